"""Mock contenders, and helpers of the benchmark tests. No test depends on how fast anything is."""

import os
import time
from functools import partial

import numpy as np
import typer
from typer.testing import CliRunner

from anyknn.bench import datasets
from anyknn.bench.case import Job
from anyknn.bench.contenders import Anyknn, Contender
from anyknn.bench.oracle import Oracle
from anyknn.bench.worker import SearchSession
from anyknn.cli.bench import bench

generate_small_data = partial(datasets.generate, "gaussian", 200, 5, 20)


def create_job(k=1, metric="euclidean", **options):
    return Job(k, metric, {"manhattan": 1, "chebyshev": np.inf, "minkowski": 3}.get(metric, 2), **options)


def create_oracle(X, queries, k=1, metric="euclidean", radius=None):
    sample = np.arange(len(X if queries is None else queries))
    return Oracle(X, queries, sample, create_job(k, metric, radius=radius))


def create_session(name, job, X, queries):
    sample = np.arange(len(X if queries is None else queries))
    return SearchSession(name, lambda: (X, queries), sample, job, splits_build=False)


def invoke_command(*arguments):
    app = typer.Typer()
    app.command()(bench)
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def get_contender_names(*classes):
    return [f"{each.__module__}:{each.__name__}" for each in classes]


class FirstRowsPeer(Contender):
    module = "numpy"

    def build(self, X, job):
        print("noise on standard output")
        return lambda queries: (None, np.tile(np.arange(job.k), (len(queries), 1)))


class MissingPeer(FirstRowsPeer):
    module = "no_such_library"


class OutOfMemoryPeer(FirstRowsPeer):
    def build(self, X, job):
        raise MemoryError("cannot allocate the index")


class CrashingPeer(FirstRowsPeer):
    def build(self, X, job):
        os._exit(7)


class HangingPeer(FirstRowsPeer):
    build_count = 0

    def build(self, X, job):
        self.build_count += 1
        time.sleep(600 if self.build_count > 1 else 0)  # the first build is the warm-up
        return super().build(X, job)


class AllocatingPeer(FirstRowsPeer):
    def build(self, X, job):
        buffer = np.ones(100_000_000, np.uint8)
        time.sleep(0.05)
        return super().build(buffer, job)


class OffByOneUlpBackend(Anyknn):
    def __init__(self):
        super().__init__("numpy")

    def build(self, X, job):
        query = super().build(X, job)
        return lambda queries: (np.nextafter(query(queries)[0], np.inf), query(queries)[1])
