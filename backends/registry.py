"""The backends by name, imported on first use."""

from functools import cache
from importlib import import_module

from .base import Backend
from .metrics import EUCLIDEAN

_CLASSES = {
    "numpy": ("numpy.backend", "NumpyBackend"),
    "numba": ("cpu.backend", "BruteBackend"),
    "kdtree": ("cpu.backend", "TreeBackend"),
    "cupy": ("gpu.backend", "CupyBackend"),
    "cupy_tree": ("gpu.backend", "CupyTreeBackend"),
}
NAMES = tuple(_CLASSES)


@cache
def get_backend(name: str) -> Backend:
    """Look up a backend.

    Parameters
    ----------
    name : str
        One of `NAMES`.

    Returns
    -------
    Backend
    """
    module, attribute = _CLASSES[name]
    return getattr(import_module(f".{module}", __package__), attribute)()


def available_backends() -> list[str]:
    """List the backends that can run on this machine.

    Returns
    -------
    list of str
        Values for the `backend` parameter.

    Examples
    --------
    >>> import anyknn
    >>> "numpy" in anyknn.available_backends()
    True
    """
    return [
        name
        for name in NAMES
        if not (get_backend(name).get_unavailable_reason() or get_backend(name).start(EUCLIDEAN))
    ]
