"""SIMD brute force: a cascade of filters over packed panels, then exact refinement of the candidates."""
