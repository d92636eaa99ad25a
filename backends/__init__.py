"""The search backends and the contract they share. See docs/architecture.md."""

# Numba records a kernel's module name in its cache, so one import under the wrong name breaks later runs.
if __name__ != "anyknn.backends":
    raise ImportError("import this package as anyknn.backends")
