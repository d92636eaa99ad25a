"""The wheel holds the whole package under one name, and runs outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_is_complete_and_runs(tmp_path):
    source, ignored = (
        tmp_path / "source",
        shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info", "*venv"),
    )
    shutil.copytree(ROOT, source, symlinks=True, ignore=ignored)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True, cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packaged_files = {name for name in wheel.namelist() if ".dist-info" not in name}
        wheel.extractall(tmp_path / "site")
    tree = os.walk(source / "anyknn", followlinks=True)
    assert packaged_files == {
        Path(directory, name).relative_to(source).as_posix() for directory, _, names in tree for name in names
    }
    code = "import anyknn; assert 'site' in anyknn.__file__; print(anyknn.search([[0], [5]], [[4]], 1)[1])"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment).strip()
        == b"[[1]]"
    )
