"""scikit-learn compatible estimators. `anyknn` exports them by name; see docs/estimators.md.

`parameters` declares the constructor parameters, `base` holds the training rows and their `Index`, `queries`
adds the neighbour queries, and `supervised` adds targets and voting. The public classes combine them.
"""
