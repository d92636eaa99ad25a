"""Fast exact k-nearest-neighbour search, with the same answer on every backend.

The public names are listed in `__init__.pyi`. Each loads on first use, so that `import anyknn` is cheap and a
search by a native metric imports neither scikit-learn nor SciPy.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
