"""Exact search of sparse rows through an inverted index. The bound is proved in docs/exactness.md."""
