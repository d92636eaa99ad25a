"""A kd-tree whose nodes and leaves are each tested by a few vector instructions."""
