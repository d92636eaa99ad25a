import numpy as np
import pytest

import anyknn
from anyknn.backends import registry
from anyknn.backends.cpu.brute.cascade import BruteSearcher
from anyknn.backends.runtime import threads
from tests import datasets, oracle
from tests.conformance import METRICS, Conformance
from tests.forced_filters import (
    HOST_FILTERS,
    METRICS_BY_FILTER,
    check_filter,
    force_filters,
    list_default_filters,
)


class TestOnTheCpu(Conformance):
    @pytest.fixture(params=[name for name in registry.NAMES if not name.startswith("cupy")])
    def backend(self, request):
        return request.param


class TestWithTheFilterCascadeForced(Conformance):
    """Most of the suite's inputs are too small for `numba` to pack the rows on its own."""

    test_pairwise_distances = None  # a distance matrix is never filtered

    @pytest.fixture
    def backend(self, monkeypatch):
        search = BruteSearcher._search
        with force_filters() as answered_counts:

            def search_and_check(searcher, *arguments):
                answered_counts.clear()
                search(searcher, *arguments)
                assert answered_counts, "no filter ran"

            monkeypatch.setattr(BruteSearcher, "_search", search_and_check)
            yield "numba"


@pytest.mark.parametrize("filter_type", HOST_FILTERS, ids=lambda filter_type: filter_type.name)
def test_each_filter_is_exact_when_forced(filter_type):
    check_filter(filter_type)


def test_every_default_filter_is_forced():
    for metric, p in METRICS:
        for filter_type in list_default_filters(metric, p):
            assert (metric, p) in METRICS_BY_FILTER[filter_type]


@pytest.mark.parametrize("n_jobs", [7, 64])
@pytest.mark.parametrize(
    ("path", "n_rows", "n_queries"),
    [("filter", 20_000, 3), ("filter", 3000, 2000), ("direct", 700_000, 2), ("kdtree", 5000, 20_000)],
)
def test_work_is_split_among_many_threads(path, n_rows, n_queries, n_jobs, monkeypatch):
    """Few queries split the rows among the threads, and many queries are split themselves."""
    run_tasks, thread_counts = threads.run_tasks, []

    def run_and_record(work, tasks, n_threads):
        thread_counts.append(min(len(tasks), n_threads))
        return run_tasks(work, tasks, n_threads)

    X, queries = datasets.make("float32", n_rows, n_queries, 12)
    monkeypatch.setattr(threads, "run_tasks", run_and_record)
    with force_filters(), monkeypatch.context() as patch:
        patch.setattr(BruteSearcher, "_should_filter", lambda *_: path == "filter")
        index = anyknn.Index(X, backend="kdtree" if path == "kdtree" else "numba", n_jobs=n_jobs)
        distances, indices = index.query(queries, 5)
    assert thread_counts[-1] > 0.8 * n_jobs  # task sizes are rounded up
    sample = np.arange(0, n_queries, n_queries // 40 + 1)
    oracle.assert_exact((distances[sample], indices[sample]), X, queries[sample], 5)
