"""Table input and output.

A `Source` (text, Parquet, NumPy, SciPy sparse) lists a file's columns and yields blocks of the selected ones.
`columns` selects and matches them, `reader` applies the missing-value policy, and `predict` connects a
reader, a model and a writer in one pipeline. Arrow does all parsing and formatting.
"""

CONTROL_ESCAPES = {code: f"\\x{code:02x}" for code in [*range(10), *range(11, 32), *range(127, 160)]}
"""A `str.translate` table for text sent to a terminal: every control character but the line feed."""
