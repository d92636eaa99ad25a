"""The on-disk cache of compiled kernels: one checksummed file per function, signature and target.

Numba's own cache misses edits to functions in other files, never matches a closure over compiled functions,
needs write access even to read, and raises on a damaged file. Here every failure is a cache miss.
"""

import contextlib
import hashlib
import logging
import pickle
import sys
import tempfile
import uuid
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize
from numba.core.compiler import CompileResult

_SOURCE_PATTERNS = ("base.py", "metrics/native.py", "cpu/**/*.py")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
logger = logging.getLogger("anyknn")


@cache
def _hash_sources() -> bytes:
    """Hash everything that the machine code depends on, apart from the target."""
    package = Path(__file__).parent.parent
    paths = sorted(path for pattern in _SOURCE_PATTERNS for path in package.glob(pattern))
    return hashlib.sha256(b"".join([numba.__version__.encode(), *map(Path.read_bytes, paths)])).digest()


def _compute_checksum(payload: bytes) -> bytes:
    return hashlib.sha256(_hash_sources() + payload).digest()


def _is_writable(directory: Path) -> bool:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return False
    return True


def _list_directories(function: Callable[..., Any]) -> list[Path]:
    """Return Numba's cache directories in its order of preference, up to the first that is writable."""
    source_path = function.__code__.co_filename
    if not Path(source_path).is_file():  # in an archive: `_hash_sources` would miss an upgrade
        return []
    locators = [caching.InTreeCacheLocator, caching.UserWideCacheLocator]
    if numba.config.CACHE_DIR:
        locators.insert(0, caching.UserProvidedCacheLocator)
    directories = []
    for locator in locators:
        directories.append(Path(locator(function, source_path).get_cache_path()))
        if _is_writable(directories[-1]):
            break
    return directories


class KernelCache(caching.NullCache):
    """The cache of one function, with the interface that Numba's dispatchers call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _list_paths(self, signature: Any, codegen: Any) -> list[Path]:
        key = repr((signature, codegen.magic_tuple(), sys.implementation.cache_tag))
        module_name = self._function.__module__.rpartition(".")[2]
        name = f"{module_name}.{self._function.__name__}"
        digest = hashlib.sha256(f"{self._function.__qualname__}{key}".encode()).hexdigest()[:24]
        return [directory / f"{name}-{digest}.nbc" for directory in _list_directories(self._function)]

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        for path in self._list_paths(sig, target_context.codegen()):
            try:
                contents = path.read_bytes()
            except OSError:
                continue
            checksum, payload = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
            if checksum == _compute_checksum(payload):
                return CompileResult._rebuild(target_context, *pickle.loads(payload))
        logger.info("compiling %s", self._function.__name__, extra={"compiling": True})
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        assert not data.library.has_dynamic_globals, "a kernel must not embed an address of this process"
        payload = serialize.dumps(data._reduce())
        for path in self._list_paths(sig, data.codegen)[-1:]:
            temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
            with contextlib.suppress(OSError):  # a full or read-only disk costs only a later compilation
                try:
                    temporary_path.write_bytes(_compute_checksum(payload) + payload)
                    temporary_path.replace(path)
                finally:
                    temporary_path.unlink(missing_ok=True)
