"""Data sets and a reference vote, shared by the estimators' tests."""

import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from tests.conftest import require


def get_data_path(name):
    require(os.environ.get("ANYKNN_DATA"), "ANYKNN_DATA, the directory of real data sets")
    return Path(os.environ["ANYKNN_DATA"], name)


def import_required(name):
    require(find_spec(name), name)
    return import_module(name)


def make_blobs(n=120, m=30, d=4, n_classes=3, seed=0):
    """Overlapping classes with no ties: rows, labels and queries."""
    rng = np.random.default_rng(seed)
    y = rng.integers(n_classes, size=n + m)
    X = rng.normal(size=(n_classes, d))[y] + rng.normal(size=(n + m, d))
    return X[:n], y[:n], X[n:]


def make_grid(n=600, m=200, seed=0):
    """Small integers, so that nearly every query has ties."""
    rng = np.random.default_rng(seed)
    return rng.integers(4, size=(n, 3)), rng.integers(3, size=n), rng.integers(4, size=(m, 3))


def sum_votes(labels, weights):
    votes = {}
    for label, weight in zip(labels, weights, strict=True):
        votes[label] = votes.get(label, 0.0) + weight
    return votes


def find_winner(labels, weights, tie_break="first"):
    votes = sum_votes(labels, weights)
    tied = [label for label in votes if votes[label] == max(votes.values())]
    return min(tied) if tie_break == "first" else tied[0]


def assert_same(result, expected):
    for actual, reference in zip(result, expected, strict=True):
        np.testing.assert_array_equal(actual, reference)
