import os
import signal

import pytest

GPU_LIBRARIES = ["torch.cuda", "cupy", "jax"]

# A shell's background job ignores Ctrl-C, and so would the child processes that some tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def require(is_present, what):
    """Skip a test whose tools are missing, unless the run has promised to have them all."""
    if not is_present:
        (pytest.fail if os.environ.get("ANYKNN_TEST_EVERYTHING") else pytest.skip)(f"needs {what}")


def get_upload_function(library):
    """Return a function that copies a NumPy array to a real GPU as that library's array, or skip the test."""
    from anyknn.backends.gpu.backend import find_missing_software

    if reason := find_missing_software():
        pytest.skip(reason)
    module = pytest.importorskip(library.partition(".")[0])
    if library == "cupy" and module.is_available():
        return module.asarray
    if library == "torch.cuda" and module.cuda.is_available():
        return lambda array: module.tensor(array, device="cuda")
    if library == "jax" and module.default_backend() == "gpu":
        return module.numpy.asarray
    pytest.skip(f"{library} finds no GPU")
