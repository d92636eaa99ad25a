"""The search suites. `define_NAME` returns the cases of the suite NAME."""

from itertools import product

from anyknn.bench import Case
from anyknn.bench.case import BACKENDS
from anyknn.bench.processes import has_avx2

from .data import format_count, make_case, make_real_case

K, M = 1000, 1_000_000
BRUTE = ["auto", "faiss", "intelex", "sklearn", "torch"]
TREES = ["auto", "nanoflann", "pykdtree", "intelex-tree", "scipy"]
BOTH = BRUTE + TREES[1:]


def define_brute() -> list[Case]:
    return [
        make_case("gaussian", 100 * K, 32, 4 * K),
        make_case("gaussian", 100 * K, 128, 4 * K),
        make_case("gaussian", 100 * K, 128, 4 * K, k=100),
        make_case("gaussian", 100 * K, 128, 4 * K, "float64"),
        make_case("gaussian", 50 * K, 768, 2 * K),
        make_real_case("glove50", BRUTE, metric="cosine"),
        make_real_case("fashion", BRUTE, "float32", k=5),
        make_case("gaussian", 50 * K, 64, K, metric="manhattan"),
    ]


def define_hard() -> list[Case]:
    """Data that defeats a cheap filter."""
    distributions = ("tight-clusters", "sorted", "heavy-tailed")
    cases = [make_case(distribution, 100 * K, 128, 2 * K) for distribution in distributions]
    cases += [make_case(distribution, 100 * K, 32, 2 * K, "float64") for distribution in distributions]
    return [*cases, make_case("gaussian", 100 * K, 128, 2 * K, k=1000)]


def define_uncompiled() -> list[Case]:
    """The NumPy backend against scikit-learn's brute force."""
    contenders = ["numpy", "sklearn"]
    cases = [make_case("gaussian", 100 * K, d, 2 * K, contenders=contenders) for d in (32, 128)]
    cases += [make_case("gaussian", 20 * K, 768, K, "float64", contenders=contenders)]
    return [*cases, make_real_case("glove50", contenders, metric="cosine")]


def define_tree() -> list[Case]:
    return [
        make_case("uniform", M, 3, 500 * K, k=1),
        make_case("uniform", M, 3, 500 * K),
        make_case("uniform", M, 8, 50 * K),
        make_real_case("lidar_urban", TREES),
        make_real_case("cities", TREES, k=5),
        make_real_case("skin", TREES, "float32", k=5),
        make_real_case("shuttle", TREES, "float32", k=5),
    ]


def define_build() -> list[Case]:
    """With one query, the time is the build."""
    contenders = ["kdtree", "pykdtree"]
    cases = [make_case("uniform", M, d, 1, k=1, contenders=contenders) for d in (3, 8)]
    return [*cases, make_real_case("lidar_urban", contenders, n_queries=1, k=1)]


def define_logn() -> list[Case]:
    """Queries alone, on a built tree."""
    options = {"contenders": ["kdtree", "nanoflann"], "timed": "queries", "series": "100k queries, k=10"}
    return [make_case("uniform", 10**power, 3, 100 * K, **options) for power in range(4, 8)]


def define_planner() -> list[Case]:
    """The ratio is the best named backend's time over that of "auto"."""
    cases = []
    grid = product(("uniform", "clusters"), (10, 3 * K), (100, K, 10 * K, 100 * K, M), (1, 3, 8, 16, 64, K))
    for distribution, m, n, d in grid:
        if n * d <= 16 * M:
            series = f"{distribution}, {format_count(m)} queries"
            cases.append(make_case(distribution, n, d, m, contenders=BACKENDS, series=series))
    off_grid = [
        ("uniform", 10 * M, 3, 1, 1),
        ("uniform", 10 * M, 2, 200 * K, 5),
        ("uniform", 300, 3, M, 3),
        ("gaussian", 2 * K, 24, 200 * K, 1),
        ("gaussian", 300 * K, 5, 150, 20),
        ("gaussian", 40 * K, 11, 20 * K, 3),
        ("gaussian", 50 * K, 6, K, 1000),
        ("gaussian", 30 * K, 500, 1, 10),
        ("clusters", 200 * K, 12, 5 * K, 100),
        ("flat", 300 * K, 32, 20 * K, 10),
        ("flat", 100 * K, 200, 10 * K, 10),
        ("duplicates", 200 * K, 20, 5 * K, 10),
    ]
    cases += [make_case(*data, k=k, contenders=BACKENDS) for *data, k in off_grid]
    for name in ("cities", "lidar_urban", "skin", "shuttle", "letter", "optdigits", "glove50"):
        cases += [make_real_case(name, BACKENDS, n_queries=count, k=5) for count in (5, None)]
    return cases


def define_pruning() -> list[Case]:
    """Structured data, where lower bounds skip most of the work."""
    peers = BRUTE[:3]
    return [
        make_real_case("fashion", peers, k=5),
        make_real_case("fashion", peers, "float32", 2 * K, metric="cosine"),
        make_real_case("sentences", peers, metric="cosine"),
        make_real_case("siftsmall", peers),
        make_real_case("glove50", peers),
        make_case("low-rank", 100 * K, 256, 4 * K, contenders=peers),
        make_case("low-rank", 30 * K, 1024, 3 * K, contenders=peers),
        make_case("clusters", 100 * K, 128, 4 * K, contenders=peers),
    ]


def define_sweep() -> list[Case]:
    """One or two factors at a time, around a wide case and a narrow one."""

    def make_wide(distribution: str = "gaussian", dtype: str | None = None, **case: object) -> Case:
        return make_case(distribution, 50 * K, 64, 2 * K, dtype, **case)

    def make_narrow(distribution: str = "uniform", dtype: str | None = None, **case: object) -> Case:
        return make_case(distribution, 200 * K, 3, 50 * K, dtype, **case)

    shapes = [
        *[(200 * K, d, 50 * K) for d in (1, 2, 5)],
        *[(50 * K, d, 2 * K) for d in (12, 17, 101)],
        (10 * K, 1001, K),
        (5 * K, 4096, 500),
        (100, 16, 100),
        (100, 32, M),
        (K, 3, M),
        (2 * K, 64, 500),
        (200 * K, 128, 1),
        (200 * K, 128, 30),
        (M, 3, 10),
        (M, 32, 300),
        (10 * M, 3, 100 * K),
    ]
    cases = [make_wide(), *(make_case("gaussian", *shape) for shape in shapes)]
    cases += [make_wide(k=1), make_wide(k=100), make_wide(k=1000), make_narrow(k=100)]
    cases += [make_wide(metric=name) for name in ("cosine", "inner_product", "manhattan", "chebyshev")]
    cases += [make_case("gaussian", 20 * K, 32, 200, metric="minkowski", p=3)]
    cases += [make_narrow(metric=name) for name in ("manhattan", "chebyshev", "cosine")]
    cases += [make_wide(dtype=dtype) for dtype in ("float64", "float16")]
    cases += [make_wide("bytes"), make_wide("bits", "bool")]
    cases += [make_wide("bytes", "int64", metric="manhattan"), make_narrow(dtype="float64")]
    cases += [make_wide(radius="kth"), make_narrow(radius="kth")]
    cases += [make_case("gaussian", 15 * K, 64, None), make_case("uniform", 200 * K, 3, None)]
    cases += map(make_wide, ("clusters", "heavy-tailed", "duplicates", "sorted", "low-rank"))
    cases += [make_wide("flat", contenders=BOTH), make_narrow("clusters"), make_narrow("duplicates")]
    cases += [make_real_case("letter", BOTH, k=5)]
    cases += [make_wide(threads=1), make_narrow(threads=1)]
    if has_avx2():
        cases += [make_wide(avx2=True), make_case("gaussian", 20 * K, 768, K, avx2=True)]
        cases += [make_wide(metric="manhattan", avx2=True), make_narrow(avx2=True)]
    return cases


def define_latency() -> list[Case]:
    """The time of one call with one query, on a built index."""
    shapes = [(K, 3), (M, 3), (K, 32), (10 * K, 128), (100 * K, 128), (20 * K, 768)]
    peers = {d: ["auto", "scipy", "faiss"] if d <= 32 else ["auto", "faiss"] for _, d in shapes}
    return [make_case("uniform", n, d, 200, contenders=peers[d], timed="single") for n, d in shapes]


def define_memory() -> list[Case]:
    shapes = [(500 * K, 256, K), (2 * K, 64, M), (10 * M, 3, 500 * K)]
    cases = [make_case("gaussian", *shape, contenders=["auto"]) for shape in shapes]
    cases += [make_case("tight-clusters", 200 * K, 128, 5 * K, k=1000, contenders=["auto"])]
    cases += [make_case("gaussian", 500 * K, 256, K, metric="cosine", contenders=["auto"])]
    return [*cases, make_case("gaussian", 500 * K, 256, K, "float64", contenders=["auto"])]


SUITES = {
    name.removeprefix("define_"): value for name, value in globals().items() if name.startswith("define_")
}
