"""Running inside a user's process: imports, threads, fork, Ctrl-C, the kernel cache and a broken Numba."""

import os
import shutil
import subprocess
import sys
import textwrap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import anyknn
from tests import datasets, oracle

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
# Prints the name of each kernel that is compiled rather than loaded.
SEARCH_AND_LOG_COMPILATION = """
import logging
handler = logging.StreamHandler(sys.stdout)
handler.addFilter(lambda record: hasattr(record, "compiling"))
logging.getLogger("anyknn").addHandler(handler)
logging.getLogger("anyknn").setLevel(logging.INFO)
assert anyknn.search(np.eye(3), np.eye(3)[1:2], 1, backend="numba")[1] == 1
"""


def run_python(code, **environment):
    """Run `code` in a new interpreter, and return its standard output."""
    command = [sys.executable, "-c", "import sys, numpy as np, anyknn\n" + textwrap.dedent(code)]
    return subprocess.check_output(
        command, text=True, timeout=600, env={**os.environ, **environment}, cwd=Path(__file__).parents[1]
    )


def test_small_searches_import_nothing_heavy_until_their_cost_accumulates():
    run_python("""
        X = np.random.default_rng(0).random((2000, 8))
        anyknn.search(X, X[:100], 5)
        assert not {"numba", "sklearn", "cupy", "scipy"} & set(sys.modules)
        for _ in range(2000):
            anyknn.search(X, X[:100], 5)
            if "numba" in sys.modules:
                break
        else:
            raise AssertionError("never switched to compiled code")
    """)


def test_backends_is_not_a_top_level_package():
    with pytest.raises(subprocess.CalledProcessError):
        run_python("import backends")


@pytest.mark.parametrize("backend", ["auto", "numpy", "numba", "kdtree"])
def test_four_threads_share_one_index(backend):
    X, queries = datasets.make("clusters", 5000, 1200, 8)
    index, expected = anyknn.Index(X, backend=backend), anyknn.search(X, queries, 5, backend="numpy")
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: index.query(queries, 5), range(8)):
            np.testing.assert_array_equal(result, expected)
    oracle.assert_exact([array[:20] for array in expected], X, queries[:20], 5)


CHECK_THREADED_SEARCH = """
def check_search():
    from tests import oracle
    X = np.random.default_rng(0).random((20000, 8), "f4")
    for backend in ("numba", "kdtree"):
        distances, indices = anyknn.search(X, X[:3000], 3, backend=backend, n_jobs=4)
        oracle.assert_exact((distances[::300], indices[::300]), X, X[:3000:300], 3)
    print("exact")
"""


@pytest.mark.parametrize("setup", ["", "check_search()"], ids=["first search", "pool already started"])
def test_search_after_the_main_thread_has_returned(setup):
    output = run_python(
        CHECK_THREADED_SEARCH
        + f"import threading\n{setup}\n"
        + "threading.Thread(target=lambda: (threading.main_thread().join(), check_search())).start()"
    )
    assert output.split() == ["exact"] * (2 if setup else 1)


def test_search_when_no_thread_can_start():
    code = "import threading\nthreading.stack_size(1 << 60)\ncheck_search()\nprint(threading.active_count())"
    assert run_python(CHECK_THREADED_SEARCH + code).split() == ["exact", "1"]


@needs_fork
def test_a_forked_child_can_search():
    run_python("""
        import os
        X = np.random.default_rng(0).random((20000, 8), "f4")
        search = lambda: [anyknn.search(X, X[:3000], 3, backend=b, n_jobs=2)[1] for b in ("numba", "kdtree")]
        expected = search()
        if (child := os.fork()) == 0:
            os._exit(not np.array_equal(search(), expected))
        assert os.waitpid(child, 0)[1] == 0
    """)


@needs_fork
@pytest.mark.parametrize("phase", ["import", "compile"])
def test_fork_while_another_thread_loads_kernels(phase):
    run_python(f"""
        import os, signal, threading, time
        has_paused = threading.Event()
        def pause(*_):
            if not has_paused.is_set():
                has_paused.set()
                time.sleep(0.5)
        if "{phase}" == "import":
            sys.addaudithook(lambda event, args: event == "import" and args[0] == "numba.core" and pause())
        else:  # the compiler calls this with its lock held, for a cached kernel too
            from numba.core.registry import cpu_target
            from numba.core.compiler_lock import global_compiler_lock
            context = cpu_target.target_context
            refresh = context.refresh
            context.refresh = lambda: (global_compiler_lock.is_locked() and pause(), refresh())
        search = lambda: anyknn.search(np.eye(3), np.eye(3)[1:2], 1, backend="numba")[1].item()
        threading.Thread(target=search).start()
        assert has_paused.wait(200)
        if (child := os.fork()) == 0:
            signal.alarm(200)
            os._exit(search() != 1)
        assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.parametrize("backend", ["numba", "kdtree"])
def test_ctrl_c_interrupts_an_endless_search(backend):
    run_python(f"""
        import signal, threading
        X = np.random.default_rng(0).random((1_000_000, 32), "f4")
        index = anyknn.Index(X, "manhattan", backend="{backend}", n_jobs=4)
        expected = index.query(X[:2000:100], 1)
        threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
        try:
            while True:
                index.query(np.asfortranarray(X), 1)  # its copy must outlive the other threads' tasks
        except KeyboardInterrupt:
            assert np.array_equal(index.query(X[:2000:100], 1), expected)
    """)


@pytest.fixture(scope="module")
def warm_cache_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    assert "compiling" in run_python(SEARCH_AND_LOG_COMPILATION, NUMBA_CACHE_DIR=str(directory))
    return directory


def test_a_damaged_cache_file_is_a_miss_and_is_replaced(warm_cache_directory, tmp_path):
    shutil.copytree(warm_cache_directory, tmp_path, dirs_exist_ok=True)
    paths = sorted(tmp_path.rglob("*.nb[ic]"))
    assert len(paths) >= 3
    for index, path in enumerate(paths):
        contents = path.read_bytes()
        middle = len(contents) // 2
        flipped = contents[:middle] + bytes([contents[middle] ^ 1]) + contents[middle + 1 :]
        path.write_bytes([b"", contents[:middle], flipped][index % 3])
    output = run_python(SEARCH_AND_LOG_COMPILATION, NUMBA_CACHE_DIR=str(tmp_path))
    assert output.count("compiling") == len(paths)
    assert run_python(SEARCH_AND_LOG_COMPILATION, NUMBA_CACHE_DIR=str(tmp_path)) == ""


def test_a_read_only_cache_is_read(warm_cache_directory):
    code = """
        import errno, tempfile
        from numba.core import event
        def deny_write(*args, **kwargs):
            raise OSError(errno.EROFS, "read-only file system")
        tempfile.TemporaryFile = deny_write  # file modes would not stop a test that runs as root
        with event.install_recorder("numba:run_pass") as compiler_passes:
            assert anyknn.search(np.eye(3), np.eye(3)[1:2], 1, backend="numba")[1] == 1
        assert not compiler_passes.buffer
    """
    run_python(code, NUMBA_CACHE_DIR=str(warm_cache_directory))


def test_a_cache_that_cannot_be_written_is_ignored(tmp_path, monkeypatch):
    from anyknn.backends.cpu import jit, kernel_cache

    (tmp_path / "file").touch()
    monkeypatch.setattr(kernel_cache, "_list_directories", lambda _: [tmp_path / "file" / "cache"])
    assert jit.compile_kernel(lambda value: value + 1)(1) == 2


@pytest.mark.parametrize(
    "setup", ["sys.modules['numba'] = None", "import os; os.environ['NUMBA_DISABLE_JIT'] = '1'"]
)
def test_auto_falls_back_when_numba_cannot_compile(setup):
    run_python(f"""
        {setup}
        import pytest
        from anyknn.backends.cpu import backend
        from tests import oracle
        backend.IMPORT_SECONDS = backend.LOAD_SECONDS = 1e-4  # so that the planner prefers compiled code
        X = np.random.default_rng(0).random((20000, 6), "f4")
        distances, indices = anyknn.search(X, X[:2000], 3)
        oracle.assert_exact((distances[::200], indices[::200]), X, X[:2000:200], 3)
        assert not {{"numba", "kdtree"}} & set(anyknn.available_backends())
        with pytest.raises(ValueError, match="(?i)cannot be used: numba"):
            anyknn.search(X, X[:2], 3, backend="numba")
    """)


@pytest.mark.parametrize("backend", ["numpy", "numba", "kdtree"])
def test_working_memory_does_not_grow_with_the_queries(backend):
    X = np.random.default_rng(0).random((64, 2), np.float32)
    queries = np.random.default_rng(1).random((3_000_000 if backend == "numpy" else 8_000_000, 2), np.float32)
    anyknn.search(X, queries[:2000], 1, backend=backend)
    tracemalloc.start()
    anyknn.search(X, queries, 1, backend=backend)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes - 16 * len(queries) < 200e6
