"""Atomic file replacement: an output is either complete or unchanged."""

import glob
import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":  # Windows needs no lock: it does not delete an open file
    import fcntl

PathLike = str | os.PathLike[str]
MAX_SYMLINK_DEPTH = 40


def check_writable(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Raise ValueError if `path` cannot be written, or is one of `inputs`."""
    target = Path(path)
    if target.is_dir():
        raise ValueError(f"{path} is a directory; give a file name")
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: the directory {target.parent} does not exist")
    if target.is_file() and any(os.path.exists(name) and target.samefile(name) for name in inputs):
        raise ValueError(f"{path} is also an input, and inputs are never overwritten; choose another output")
    if _find_descriptor(target) is None and not os.access(
        target if target.exists() else target.parent, os.W_OK
    ):
        raise ValueError(f"cannot write {path}: permission denied")


@contextmanager
def open_atomic(path: PathLike) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the block raises no exception.

    A pipe, a device or an open descriptor such as /dev/stdout is written directly.
    """
    check_writable(path)
    descriptor = _find_descriptor(Path(path))
    if descriptor is not None or (os.path.exists(path) and not os.path.isfile(path)):
        # Reopening a descriptor by name would truncate the file that it appends to.
        with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
            yield stream
        return
    target = Path(path).resolve()
    prefix = f".{target.name[:100]}."
    for candidate in target.parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 8}.partial"):
        _remove_unless_locked(candidate)
    temporary_path = target.with_name(f"{prefix}{secrets.token_hex(4)}.partial")
    with ExitStack() as stack:
        stack.callback(temporary_path.unlink, missing_ok=True)
        with _create_locked(temporary_path, stack) as stream:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary_path, target)


def _find_descriptor(path: Path) -> int | None:
    """Return N if `path` is /dev/fd/N or a symbolic link to it."""
    for _ in range(MAX_SYMLINK_DEPTH):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _create_locked(path: Path, stack: ExitStack) -> BinaryIO:
    """Create `path`, locked until `stack` exits or the process dies."""
    while True:
        stream = open(path, "xb")  # noqa: SIM115
        if sys.platform != "win32":
            stack.callback(os.close, lock_descriptor := os.dup(stream.fileno()))
            with suppress(OSError):  # on a file system without locks, no other writer removes the file
                fcntl.flock(lock_descriptor, fcntl.LOCK_EX)
        if path.exists():  # another writer may have removed it before it was locked
            return stream
        stream.close()


def _remove_unless_locked(path: Path) -> None:
    """Remove a temporary file whose writer was killed."""
    with suppress(OSError), ExitStack() as stack:
        if sys.platform != "win32":
            fcntl.flock(stack.enter_context(open(path, "rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
        path.unlink()
