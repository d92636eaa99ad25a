from importlib.util import find_spec

import pytest

from tests.conftest import require


@pytest.fixture(scope="session")
def cluster():
    """Two worker processes of one thread each, on the loopback address."""
    require(find_spec("distributed"), "dask.distributed")
    from anyknn.dask.local import local_cluster

    with local_cluster(2) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with cluster.get_client() as client:
        client.wait_for_workers(2, timeout=120)
        yield client
