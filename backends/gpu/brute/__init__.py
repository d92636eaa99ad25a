"""Brute force on a GPU: a cascade of filters, and refinement of the rows that pass."""
