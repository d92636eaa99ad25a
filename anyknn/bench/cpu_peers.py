"""Adapters for the CPU libraries, each through its fastest interface."""

import pkgutil
from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

from .case import Job, Status
from .contenders import EUCLIDEAN_METRICS, METRICS, Contender, Query


class CpuPeer(Contender):
    """Computes cosine as the Euclidean distance between normalized rows, which is fastest in every peer."""

    dtype: type | None = None

    def convert(self, rows: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(rows, self.dtype) if self.dtype else super().convert(rows)

    def build(self, X: np.ndarray, job: Job) -> Query:
        if job.radius is not None and job.metric in ("sqeuclidean", "cosine"):
            job = job._replace(radius=(job.radius * (2 if job.metric == "cosine" else 1)) ** 0.5)
        if job.metric != "cosine":
            return self.build_index(X, job)
        query = self.build_index(_normalize_rows(X), job)
        return lambda queries: query(_normalize_rows(queries))

    @abstractmethod
    def build_index(self, X: np.ndarray, job: Job) -> Query: ...


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return rows * (1 / np.where(norms > 0, norms, 1))[:, None]


class _RaggedArray:
    """Slices a flat array on demand, so that slicing is not timed."""

    def __init__(self, values: np.ndarray, offsets: np.ndarray) -> None:
        self.values, self.offsets = values, offsets

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.offsets[row] : self.offsets[row + 1]]


class Faiss(CpuPeer):
    module, metrics, dtype = "faiss", METRICS, np.float32

    def find_skip_reason(self, job: Job) -> tuple[Status, str] | None:
        if job.radius is not None and job.metric not in (*EUCLIDEAN_METRICS, "inner_product"):
            return "unsupported", f"does not support radius search with metric={job.metric!r}"
        return super().find_skip_reason(job)

    def build_index(self, X: np.ndarray, job: Job) -> Query:
        import faiss

        metric = {
            "inner_product": faiss.METRIC_INNER_PRODUCT,
            "manhattan": faiss.METRIC_L1,
            "chebyshev": faiss.METRIC_Linf,
            "minkowski": faiss.METRIC_Lp,
        }.get(job.metric, faiss.METRIC_L2)
        if job.radius is None and job.timed == "search":  # avoids the copy that an index makes
            return lambda queries: faiss.knn(queries, X, job.k, metric, job.p)
        index = faiss.IndexFlat(X.shape[1], metric)
        index.metric_arg = job.p
        index.add(X)
        if job.radius is None:
            return lambda queries: index.search(queries, job.k)
        threshold = job.radius**2 if metric == faiss.METRIC_L2 else job.radius

        def search_range(queries: np.ndarray) -> tuple[Any, Any]:
            offsets, distances, indices = index.range_search(queries, threshold)
            return distances, _RaggedArray(indices, offsets)

        return search_range


class Torch(CpuPeer):
    module, metrics, dtype = "torch", (*EUCLIDEAN_METRICS, "inner_product"), np.float32
    supports_radius = False

    def build_index(self, X: np.ndarray, job: Job) -> Query:
        import torch

        rows = torch.from_numpy(X)
        is_product = job.metric in ("inner_product", "cosine")
        squared_norms = None if is_product else torch.linalg.vector_norm(rows, dim=1).square()
        batch_size = min(1024, max(16, (1 << 25) // len(X)))

        def search_knn(queries: np.ndarray) -> tuple[Any, Any]:
            buffer, results = torch.empty(min(batch_size, len(queries)), len(X)), []
            for batch in torch.from_numpy(queries).split(batch_size):
                scores = buffer[: len(batch)]
                if is_product:
                    torch.mm(batch, rows.T, out=scores)
                else:
                    torch.addmm(squared_norms, batch, rows.T, alpha=-2, out=scores)
                results.append(scores.topk(job.k, largest=is_product))
            distances, indices = map(torch.cat, zip(*results, strict=True))
            return distances, indices.numpy()

        return search_knn


class ScikitLearn(CpuPeer):
    module, algorithm = "sklearn", "brute"

    @cached_property
    def _estimator_class(self) -> Any:
        return pkgutil.resolve_name(f"{self.module}.neighbors:NearestNeighbors")

    def build_index(self, X: np.ndarray, job: Job) -> Query:
        metric = "euclidean" if job.metric in EUCLIDEAN_METRICS else job.metric
        p = job.p if metric == "minkowski" else 2
        model = self._estimator_class(
            n_neighbors=job.k, algorithm=self.algorithm, metric=metric, p=p, n_jobs=job.threads
        ).fit(X)
        if job.radius is None:
            return model.kneighbors
        return lambda queries: model.radius_neighbors(queries, job.radius)


class ScikitLearnTree(ScikitLearn):
    algorithm = "kd_tree"


class Intelex(ScikitLearn):
    module, supports_radius = "sklearnex", False  # it delegates radius search to scikit-learn


class IntelexTree(Intelex):
    algorithm, metrics = "kd_tree", EUCLIDEAN_METRICS


class SciPy(CpuPeer):
    module, dtype = "scipy", np.float64

    def build_index(self, X: np.ndarray, job: Job) -> Query:
        from scipy.spatial import cKDTree

        tree = cKDTree(X, balanced_tree=False)
        options = {"p": job.p, "workers": 1 if job.timed == "single" else job.threads}
        if job.radius is None:
            return lambda queries: tree.query(queries, job.k, **options)
        options["return_sorted"] = False
        return lambda queries: (None, tree.query_ball_point(queries, job.radius, **options))


class Pykdtree(CpuPeer):
    module, metrics, supports_radius = "pykdtree", EUCLIDEAN_METRICS, False

    def build_index(self, X: np.ndarray, job: Job) -> Query:
        from pykdtree.kdtree import KDTree

        tree = KDTree(X)
        return lambda queries: tree.query(queries, job.k)


class Nanoflann(CpuPeer):
    module, metrics = "napf", (*EUCLIDEAN_METRICS, "manhattan")

    def build_index(self, X: np.ndarray, job: Job) -> Query:
        import napf

        tree = napf.KDT(X, metric=int(job.p), nthread=job.threads)
        thread_count = 1 if job.timed == "single" else job.threads
        if job.radius is None:
            return lambda queries: tree.knn_search(queries, job.k, thread_count)
        threshold = job.radius**job.p
        return lambda queries: tree.radius_search(queries, threshold, True, thread_count)[::-1]
