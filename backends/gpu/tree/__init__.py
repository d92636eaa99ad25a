"""A tree of boxes on a GPU, for few columns."""
