"""Search in plain NumPy, with nothing to compile. It is the only backend for metrics with no filter."""
