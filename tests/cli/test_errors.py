"""Input errors carry options and locations as data, and only the command line formats flags."""

import pickle
import re
from pathlib import Path

import pytest

import anyknn.io
from anyknn.cli.options import format_flag
from anyknn.io.errors import InputError
from anyknn.io.source import ReadOptions
from anyknn.io.training import read_training


def test_an_input_error_keeps_its_data_through_pickle(tmp_path):
    (path := tmp_path / "table.csv").write_text("a,b c\n1,2\n3,\n")
    with pytest.raises(InputError) as caught:
        read_training([path], ReadOptions(), target=None)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.row, error.column) == (1, "b c")
    assert str(error).endswith("set drop='b c' or missing='skip' or missing='median'")
    assert error.format_message(format_flag).endswith(
        "set --drop 'b c' or --missing skip or --missing median"
    )


def test_the_io_package_names_no_flag():
    sources = list(Path(anyknn.io.__file__).parent.glob("*.py"))
    assert sources and [path.name for path in sources if re.search(r"--[a-z]", path.read_text("utf-8"))] == []
