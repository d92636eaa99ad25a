"""The `cupy` and `cupy_tree` backends. See docs/gpu.md.

Nothing here imports CuPy until a device is used.
"""
