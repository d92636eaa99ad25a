"""Each CPU adapter must run the same search as anyknn."""

import platform
from importlib.util import find_spec
from itertools import product

import pytest

from anyknn.bench.contenders import CPU_PEERS, METRICS, create_contender
from anyknn.bench.processes import Worker
from tests.bench.common import create_job, create_oracle, create_session, generate_small_data
from tests.conftest import require


def compute_wrong_shares(name):
    X, queries = generate_small_data()
    variants = [(None, 3, False, "search"), (queries, 1, False, "search"), (queries, 3, True, "search")]
    shares = {}
    for metric, (points, k, has_radius, timed) in product(
        METRICS, [*variants, (queries, 3, False, "single")]
    ):
        radius = create_oracle(X, points, k, metric).get_median_radius() if has_radius else None
        job = create_job(k, metric, radius=radius, timed=timed)
        if not create_contender(name).find_skip_reason(job):
            session = create_session(name, job, X, points)
            session.prepare()
            _, indices = session.extract_output(session.run_once()[1])
            shares[job] = create_oracle(X, points, k, metric, radius).compute_wrong_share(indices)
    return shares


@pytest.mark.parametrize("name", CPU_PEERS)
def test_peer_returns_the_true_neighbours(name):
    module = create_contender(name).module
    if module == "sklearnex" and platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("scikit-learn-intelex is built for x86-64 only")
    require(find_spec(module), f"{module}, from the bench extra")
    with Worker(name, 1) as worker:  # peers load OpenMP runtimes that conflict with each other
        shares = worker.call(300, compute_wrong_shares, name)
    assert len(shares) >= 9 and shares == dict.fromkeys(shares, 0)
