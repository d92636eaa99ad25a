"""Adapters for the GPU libraries: Euclidean kNN on float32 CuPy arrays, shared through DLPack."""

from abc import abstractmethod
from functools import cache
from typing import Any

from .case import Job, Status
from .contenders import Contender, Query
from .gpu import download, get_free_bytes

_MAX_BATCH_PAIRS = 1 << 29
_DLPACK_CPU = 1


class GpuPeer(Contender):
    metrics, supports_radius = ("euclidean",), False

    def find_skip_reason(self, job: Job) -> tuple[Status, str] | None:
        if job.device == "cpu":
            return "unsupported", "runs only with --gpu"
        return super().find_skip_reason(job)

    def convert(self, rows: Any) -> Any:
        return rows

    def build(self, X: Any, job: Job) -> Query:
        import cupy

        if job.device == "gpu":
            return self.build_index(X, job.k)
        query = self.build_index(self.convert(cupy.asarray(X)), job.k)
        return lambda queries: tuple(map(download, query(self.convert(cupy.asarray(queries)))))

    @abstractmethod
    def build_index(self, X: Any, k: int) -> Query: ...


class TorchPeer(GpuPeer):
    module = "torch"

    def convert(self, rows: Any) -> Any:
        import torch

        if rows.__dlpack_device__()[0] != _DLPACK_CPU and not torch.cuda.is_available():
            raise ImportError("this build of PyTorch cannot use the GPU")
        return torch.from_dlpack(rows)

    def release_memory(self) -> None:
        import torch

        torch.cuda.empty_cache()


class TorchCdist(TorchPeer):
    def build_index(self, X: Any, k: int) -> Query:
        import torch

        torch.set_float32_matmul_precision("highest")  # no TF32
        compute_scores = self._prepare_scores(X)
        batch_size = max(1, min(_MAX_BATCH_PAIRS, get_free_bytes() // 32) // len(X))

        def search_knn(queries: Any) -> Any:
            results = [compute_scores(batch).topk(k, largest=False) for batch in queries.split(batch_size)]
            return results[0] if len(results) == 1 else tuple(map(torch.cat, zip(*results, strict=True)))

        return search_knn

    def _prepare_scores(self, X: Any) -> Any:
        import torch

        return lambda batch: torch.cdist(batch, X)


class TorchAddmm(TorchCdist):
    def _prepare_scores(self, X: Any) -> Any:
        squared_norms = X.norm(dim=1).square()
        return lambda batch: squared_norms.addmm(batch, X.T, alpha=-2)


class FlashLib(TorchPeer):
    module = "flashlib"

    def build_index(self, X: Any, k: int) -> Query:
        from flashlib import flash_knn

        return lambda queries: flash_knn(queries, X, k)


class Certex(TorchPeer):
    module = "certex"

    def build_index(self, X: Any, k: int) -> Query:
        from certex import Index

        index = Index(X.shape[1])
        index.add(X)
        return lambda queries: index.search(queries, k)

    def release_memory(self) -> None:
        from certex.index import trim_pool

        trim_pool()
        super().release_memory()


class Cuvs(GpuPeer):
    module = "cuvs"

    def build_index(self, X: Any, k: int) -> Query:
        from cuvs.common import Resources
        from cuvs.neighbors import brute_force

        resources = Resources()
        index = brute_force.build(X, resources=resources)

        def search_knn(queries: Any, _rows: Any = X) -> Any:  # the index does not keep X alive
            return brute_force.search(index, queries, k, resources=resources)

        return search_knn


class FaissGpu(GpuPeer):
    module = "faiss"

    def build_index(self, X: Any, k: int) -> Query:
        import cupy
        import faiss

        if not hasattr(faiss, "StandardGpuResources"):
            raise ImportError("this build of faiss has no GPU support")
        float_pointer, index_pointer = faiss.cast_integer_to_float_ptr, faiss.cast_integer_to_idx_t_ptr
        index: Any = faiss.GpuIndexFlatL2(_get_faiss_resources(), X.shape[1])
        index.add_c(len(X), float_pointer(X.data.ptr))

        def search_knn(queries: Any) -> tuple[Any, Any]:
            distances, indices = (cupy.empty((len(queries), k), dtype) for dtype in ("float32", "int64"))
            outputs = float_pointer(distances.data.ptr), index_pointer(indices.data.ptr)
            index.search_c(len(queries), float_pointer(queries.data.ptr), k, *outputs)
            return distances, indices

        return search_knn

    def release_memory(self) -> None:
        _get_faiss_resources.cache_clear()


@cache
def _get_faiss_resources() -> Any:
    """Allocate faiss's scratch memory once per case, so that it is not timed."""
    import faiss

    resources = faiss.StandardGpuResources()
    resources.setDefaultNullStreamAllDevices()  # the stream that CuPy uses
    return resources


class GpuTreePeer(GpuPeer):
    is_extrapolated = False  # a subset of the queries does not occupy the GPU


class CupyKdTree(GpuTreePeer):
    module = "cupyx"

    def build_index(self, X: Any, k: int) -> Query:
        from cupyx.scipy.spatial import KDTree

        tree = KDTree(X)
        return lambda queries: tree.query(queries, k)


class CupyKnn(GpuTreePeer):
    module = "cupy_knn"

    def __init__(self) -> None:
        self._trees: dict[int, Any] = {}

    def build_index(self, X: Any, k: int) -> Query:
        from cupy_knn import LBVHIndex

        if k not in self._trees:  # loading the kernel for k is not part of the build
            self._trees[k] = LBVHIndex()
            self._trees[k].prepare_knn_default(k)
        tree = self._trees[k]
        tree.build(X)
        return lambda queries: tree.query_knn(queries)[1::-1]

    def release_memory(self) -> None:
        self._trees.clear()


class Jztree(GpuTreePeer):
    module = "jztree"

    def convert(self, rows: Any) -> Any:
        import jax

        return jax.numpy.from_dlpack(rows)

    def build_index(self, X: Any, k: int) -> Query:
        import jax
        from jztree.knn import knn

        return lambda queries: jax.block_until_ready(knn.jit(X, k=k, part_query=queries))
