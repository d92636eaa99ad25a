import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from imblearn.pipeline import make_pipeline
from imblearn.under_sampling import EditedNearestNeighbours
from numpy.testing import assert_array_equal
from scipy import sparse

from anyknn import CondensedNearestNeighbors, EditedNearestNeighbors, KNeighborsClassifier
from anyknn.estimators import samplers
from tests import oracle

from .helpers import find_winner, make_blobs, make_grid


def condense_sequentially(X, y, metric):
    matrix, prototypes, is_changed = oracle.distance_matrix(X, X, metric), [0], True
    while is_changed:
        is_changed = False
        for row in range(len(X)):
            if row not in prototypes and y[prototypes[matrix[row, prototypes].argmin()]] != y[row]:
                prototypes, is_changed = sorted([*prototypes, row]), True
    return prototypes


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    make=st.sampled_from([make_blobs, make_grid]),
    seed=st.integers(0, 1000),
    metric=st.sampled_from(["euclidean", "manhattan", "cosine"]),
    form=st.sampled_from([np.array, sparse.csr_array]),
    leaf=st.sampled_from([1, 13, 256]),
)
def test_condensing_equals_the_textbook_loop(make, seed, metric, form, leaf):
    X, y, _ = make(n=90, seed=seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(samplers, "_LEAF_ROWS", leaf)
        kept = CondensedNearestNeighbors(metric=metric).fit(form(X), y).sample_indices_
    assert kept.tolist() == condense_sequentially(X, y, metric)


def test_after_condensing_1nn_gets_every_row_right():
    X, y, _ = make_blobs(n=2000)
    X, first = np.unique(np.round(2 * X), axis=0, return_index=True)  # ties, but no contradictions
    rows, labels = CondensedNearestNeighbors().fit_resample(X, y[first])
    assert len(rows) < 0.7 * len(X)
    assert KNeighborsClassifier(1).fit(rows, labels).score(X, y[first]) == 1


@pytest.mark.parametrize("tie_break", ["first", "nearest"])
def test_editing_equals_the_textbook_rule(tie_break):
    X, y, _ = make_grid(n=200)
    right = [find_winner(y[rows], [1] * 3, tie_break) for rows in oracle.search(X, None, 3)[1]] == y
    assert_array_equal(
        EditedNearestNeighbors(tie_break=tie_break).fit(X, y).sample_indices_, np.flatnonzero(right)
    )


def test_editing_agrees_with_imbalanced_learn():
    X, y, _ = make_blobs()
    reference = EditedNearestNeighbours(sampling_strategy="all", kind_sel="mode")
    reference.fit_resample(X, y)
    assert_array_equal(EditedNearestNeighbors().fit(X, y).sample_indices_, np.sort(reference.sample_indices_))


def test_no_class_disappears():
    X, y, _ = make_blobs()
    y[[5, 50, 100]] = 9
    with pytest.warns(UserWarning, match=r"classes \[9\]"):
        assert (EditedNearestNeighbors().fit_resample(X, y)[1] == 9).sum() == 3
    assert set(CondensedNearestNeighbors().fit_resample(np.zeros_like(X), y)[1]) == {0, 1, 2, 9}


@pytest.mark.parametrize("estimator_class", [EditedNearestNeighbors, CondensedNearestNeighbors])
def test_in_a_pipeline_with_frames(estimator_class):
    X, y, _ = make_blobs()
    frame, labels = (
        pd.DataFrame(X, columns=list("abcd")),
        pd.Series(np.array(list("xyz"))[y], name="kind"),
    )
    sampler = estimator_class(scale="standard")
    rows, kept = sampler.fit_resample(frame, labels)
    assert rows.equals(frame.iloc[sampler.sample_indices_])
    assert kept.equals(labels.iloc[sampler.sample_indices_])
    pipeline = make_pipeline(estimator_class(scale="standard"), KNeighborsClassifier(1)).fit(frame, labels)
    assert_array_equal(pipeline.predict(frame), KNeighborsClassifier(1).fit(rows, kept).predict(frame))
