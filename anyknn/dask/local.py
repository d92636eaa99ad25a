"""A single-host cluster."""

from typing import Any

from distributed import LocalCluster


def local_cluster(worker_count: int, **options: Any) -> LocalCluster:
    """Start single-thread worker processes. Dask runs any code it is sent, so they listen on loopback."""
    return LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        # The scheduler serves health checks even with no dashboard: keep that off the shared default port.
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        **options,
    )
