import concurrent.futures
import json
import os
import platform

import pytest

from kh_jax.sweeps.workers import Workers

CORES = sorted(os.sched_getaffinity(0))


def cores_of_calls(folder, jobs):
    workers, files = Workers(jobs), [folder / f"{job}.json" for job in range(jobs)]
    code = "import os, pathlib; pathlib.Path(file).write_text(str(sorted(os.sched_getaffinity(0))))"
    with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
        list(pool.map(lambda file: workers.call("job", exec, code, {"file": file}), files))
    return [json.loads(file.read_text()) for file in files]


def test_one_job_has_every_core(tmp_path):
    assert cores_of_calls(tmp_path, 1) == [CORES]


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
def test_jobs_divide_the_cores_among_them(tmp_path):
    first, second = cores_of_calls(tmp_path, 2)
    assert sorted(first + second) == CORES


def test_more_jobs_than_cores_share_them(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(CORES[:1]))
    assert cores_of_calls(tmp_path, 2) == [CORES[:1]] * 2


REUSE = """
import concurrent.futures, pathlib, resource
from kh_jax.devices import process

def faults(size):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    assert len(b"x" * size)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

process.start()
found = []
for _ in range(3):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        found.append(list(pool.map(faults, [100 << 20] * 2))[1])
pathlib.Path(file).write_text(str(max(found)))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc")
def test_a_workers_threads_reuse_freed_memory(tmp_path):
    Workers().call("job", exec, REUSE, {"file": tmp_path / "faults"})
    assert int((tmp_path / "faults").read_text()) < 10
