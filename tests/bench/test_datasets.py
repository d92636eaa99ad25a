import gzip
import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from anyknn.bench import datasets


@pytest.fixture
def fashion(tmp_path, monkeypatch):
    """Four small IDX files, served locally in place of the official URL."""
    (directory := tmp_path / "served").mkdir()
    shapes, checksums = [(6, 2, 3), (6,), (2, 2, 3), (2,)], {}
    for name, shape in zip(datasets.FASHION_SHA256, shapes, strict=True):
        header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
        (directory / name).write_bytes(content := gzip.compress(header + bytes(range(np.prod(shape)))))
        checksums[name] = hashlib.sha256(content).hexdigest()
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(datasets, "FASHION_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(datasets, "FASHION_SHA256", checksums)
        monkeypatch.setattr(datasets, "FASHION_DEBIAN_DIRECTORY", tmp_path / "not-installed")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "*")
        yield directory
        server.shutdown()


@pytest.mark.parametrize("source", ["directory", "debian", "download"])
def test_fashion_mnist_sources(source, fashion, monkeypatch, tmp_path):
    if source == "debian":
        monkeypatch.setattr(datasets, "FASHION_DEBIAN_DIRECTORY", fashion)
    images = datasets.fashion_mnist(fashion if source == "directory" else None)
    np.testing.assert_array_equal(images.X, np.arange(36).reshape(6, 6))
    assert (images.y.shape, images.X_test.shape, images.y_test.tolist()) == ((6,), (2, 6), [0, 1])
    assert (tmp_path / "cache").exists() == (source == "download")


def test_corrupt_download_is_rejected_and_not_cached(fashion):
    path = fashion / "t10k-images-idx3-ubyte.gz"
    content = path.read_bytes()
    path.write_bytes(content[:-9])
    with pytest.raises(OSError, match="checksum"):
        datasets.fashion_mnist()
    with pytest.raises(ValueError, match=path.name):
        datasets.fashion_mnist(fashion)
    path.unlink()
    with pytest.raises(OSError, match="cannot download"):
        datasets.fashion_mnist()
    path.write_bytes(content)
    assert datasets.fashion_mnist().X_test.shape == (2, 6)
    path.unlink()
    assert datasets.fashion_mnist().X_test.shape == (2, 6)
