"""The compiled CPU backends, in Numba: SIMD brute force, a kd-tree and an inverted index."""
