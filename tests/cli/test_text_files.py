"""Each variant of a text table gives the clean table's values, or an error that names the cause."""

import csv
import gzip
import io
import tempfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anyknn.io import quoting, text
from anyknn.io.source import ReadOptions
from anyknn.io.training import read_training

CLEAN = "a,b,kind\n1.5,20,x\n-2.25,30,y\n3,40.5,x\n4,50,y\n"
ROWS = [[1.5, 20], [-2.25, 30], [3, 40.5], [4, 50]]
BODY = CLEAN.partition("\n")[2]
VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "padded": CLEAN.replace(",", " , "),
    "padded quotes": CLEAN.replace(",x", ', "x"'),
    "runs of spaces": "  " + CLEAN.replace(",", "   ").replace("\n", " \n  "),
    "savetxt header": "# " + CLEAN.replace(",", " "),
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "empty rows": "\n" + CLEAN.replace("x\n", "x\n\n,,\n  \n"),
    "title": "Fruit, weighed\n\n" + CLEAN,
    "padded title": "Fruit,,\nYear,2024,\n,,\n" + CLEAN,
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'a,b,kind\n"1,5",20,x\n"-2,25",30,y\n3,"40,5",x\n4,50,y\n',
    "excel hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters in the data": "a,b,kind\n" + BODY.replace("\n", ",\n"),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "no header": BODY,
    "year as title": "2024\n" + CLEAN,
    "numbered header": "0,1,2\n" + BODY,
}


def read_table(tmp_path, content, label="-1", **options):
    path = Path(tmp_path, "table.csv")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_training([path], ReadOptions(**options), target="class", label=label)


def get_labels(training):
    return np.array(training.schema.spellings or training.classes).astype(str)[training.targets].tolist()


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_reads_as_the_clean_file(tmp_path, name):
    training = read_table(tmp_path, VARIANTS[name])
    assert training.rows.tolist() == ROWS
    assert get_labels(training) == list("xyxy")
    assert training.schema.names == (["0", "1"] if name in ("no header", "numbered header") else ["a", "b"])


def test_gzip_and_named_encodings(tmp_path):
    assert read_table(tmp_path, gzip.compress(CLEAN.encode())).rows.tolist() == ROWS
    for encoding in ("cp1252", "utf-16"):
        content = CLEAN.replace("x", "é").encode(encoding)
        assert get_labels(read_table(tmp_path, content, encoding=encoding)) == list("éyéy")
        with pytest.raises(ValueError, match=r"not UTF-8.*encoding='cp1252'"):
            read_table(tmp_path, content)


@pytest.mark.parametrize(
    "original",
    [
        ["NA", "null"],
        ["yes", "no"],
        ["01", "1"],
        ["-1", "+1"],
        ["1.0", "10.0", "2.0"],
        ["TRUE", "false"],
        ["10", "9"],
        ["0.5", "10.5", "2.5"],
    ],
)
def test_labels_keep_their_spelling(tmp_path, original):
    content = "a,kind\n" + "".join(f"{row}.5,{label}\n" for row, label in enumerate(original))
    assert get_labels(read_table(tmp_path, content, "kind")) == original


@pytest.mark.parametrize("first", ["Id,", "Unnamed: 0,", ",", "PassengerId,", ""])
def test_a_leading_id_is_not_a_feature(tmp_path, first):
    content = f"{first}a,b,kind\n" + "".join(f"00{row},{line}\n" for row, line in enumerate(BODY.split()))
    training = read_table(tmp_path, content)
    assert training.rows.tolist() == ROWS
    assert training.ids.tolist() == ["000", "001", "002", "003"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b,kind\n", "no rows"),
        (CLEAN + "5,x\n", "line 6 has 2 cells, but the other rows have 3"),
        (CLEAN + "5,6,7,x\n", "line 6 has 4 cells"),
        ("7,x\n" + BODY, "line 1.*header=True or header=False"),
        ("7,8\n" + BODY, "line 1 has 2 cells"),
        ("NA,NA,x\n" + BODY, r"row 0 \(line 1\), column '0' has 'NA'"),
        ("1,oops,x\n" + BODY, "line 1.*header=True or header=False"),
        (CLEAN.replace("30,y", '30,"y'), "line 3 opens a quote"),
        (CLEAN.replace("\n3,", "\n\n,"), r"row 2 \(line 5\), column 'a' is empty.*drop='a'.*skip.*median"),
        (CLEAN.replace("40.5", "inf"), r"row 2 \(line 4\), column 'b' has 'inf'"),
        ("a,b,kind\n1,2,x\n3,4,y\n5,6,y\n0x10,4,x\n", "has '0x10'"),
        (CLEAN.replace("30,y", "30,"), r"row 1 \(line 3\): the label column 'kind' is empty"),
        ("a;b;kind\n1.234;2;x\n5.678;3;y\n", "'1.234'.*thousands.*decimal="),
        ("a\tb\tkind\n1,234\t2\tx\n5,678\t3\ty\n", "'1,234'.*thousands.*decimal="),
        ("a;b;kind\n1,5;2;x\n2,5;3;y\n1.234;3;y\n", "'1.234'"),
        ("1,2x,3,4,x\n1,2,3,4,y\n2,2,3,4,y\n", "line 1.*header=True or header=False"),
        (CLEAN.replace("a,b", "a,a"), "2 columns called 'a'"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "truncated or damaged"),
        (b"PK\x03\x04....", "workbook"),
    ],
)
def test_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_table(tmp_path, content)


def test_later_chunks_are_not_narrowed_to_the_first_dtype(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 500)
    early = "a,kind\n" + "7,1\n" * 1000
    training = read_table(tmp_path, early + "300,1\n0.25,01\n16777217,one\n", "kind")
    assert training.rows[-4:, 0].tolist() == [7, 300, 0.25, 16777217]
    assert get_labels(training)[-3:] == ["1", "01", "one"]
    with pytest.raises(ValueError, match=r"row 1000 \(line 1002\), column 'a' has 'oops'"):
        read_table(tmp_path, early + "oops,1\n", "kind")


@pytest.mark.parametrize("content", [CLEAN, CLEAN.replace("x", '"x, ""z"""').replace("\n", "\n\n")])
def test_a_valid_file_is_parsed_once_and_without_the_quote_regex(tmp_path, monkeypatch, content):
    monkeypatch.setattr(text.csv, "read_csv", read_csv := Mock(wraps=text.csv.read_csv))
    monkeypatch.setattr(quoting, "re", regex_module := Mock())
    assert read_table(tmp_path, content).rows.tolist() == ROWS
    parsed_types = [call.args[3].column_types["0"] for call in read_csv.call_args_list]
    assert parsed_types == ["uint8", "double"] and not regex_module.mock_calls


def test_pixels_are_stored_as_bytes(tmp_path):
    assert read_table(tmp_path, "a,b,kind\n0,255,x\n3,4,y\n").rows.dtype == np.uint8


text_cells = st.text('ab ,;"\n\té', min_size=1, max_size=6).map(lambda value: f"w{value}w")
numbers = st.floats(-1e30, 1e30) | st.integers(0, 300)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(numbers, text_cells, numbers), min_size=1, max_size=30),
    st.sampled_from(",\t;|"),
    st.sampled_from([120, 1 << 20]),
)
def test_csv_module_output_round_trips(rows, delimiter, chunk):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter, lineterminator="\n").writerows([("a", "kind", "b"), *rows])
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "CHUNK_CHARACTERS", chunk)
        training = read_table(directory, content.getvalue(), "kind", decimal=".")
    assert training.rows.tolist() == [[a, b] for a, _, b in rows]
    assert get_labels(training) == [kind for _, kind, _ in rows]
