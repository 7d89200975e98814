import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

# Runs several commands in one process, which spares JAX's import for each. It stops at the first failure.
COMMANDS = """
import json, os, sys
from kh_jax.cli.main import main
exec(os.environ.get("PRELUDE", ""))
if "GUARD_THE_LOOP" in os.environ:  # An array that moves to or between devices unasked is then an error.
    import jax
    from kh_jax.training.loop import Loop
    Loop.run = jax.transfer_guard("disallow")(Loop.run)
sys.exit(next(filter(None, map(main, json.loads(sys.argv[1]))), 0))
"""


class Job:
    """A JAX cluster on loopback, with `devices` CPU devices in each process."""

    def __init__(self, folder, commands, processes, devices, variables):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
        self.folder, self.hosts = folder, []
        for index in range(processes):
            own = {"JAX_NUM_CPU_DEVICES": str(devices)}
            if processes > 1:
                own |= {"KH_JAX_COORDINATOR": coordinator, "KH_JAX_PROCESSES": str(processes)}
                own |= {"KH_JAX_PROCESS_ID": str(index)}
            with open(folder / f"{index}.out", "w") as out, open(folder / f"{index}.err", "w") as err:
                words = [sys.executable, "-c", COMMANDS, json.dumps(commands, default=str)]
                environment = os.environ | own | variables
                self.hosts.append(subprocess.Popen(words, env=environment, stdout=out, stderr=err))

    def text(self, name):
        return (self.folder / name).read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert self.hosts[0].poll() is None and time.monotonic() < deadline, self.text("0.err")
            time.sleep(0.002)

    def statuses(self):
        return [host.wait(300) for host in self.hosts]

    def finish(self):
        assert not any(self.statuses()), self.text("0.err")
        return self


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    jobs = []

    def start(*commands, processes=1, devices=1, **variables):
        jobs.append(Job(tmp_path_factory.mktemp("job"), commands, processes, devices, variables))
        return jobs[-1]

    yield start
    for job in jobs:
        for host in job.hosts:
            host.kill()


@pytest.fixture(scope="session")
def train(corpus, tiny):
    """The arguments of a float32 run with dropout, whose 48 examples take six steps."""

    def train(out, *bindings, steps=20):
        bindings = ["Schedule.learning_rate=1e-3", *bindings]
        more = [part for binding in bindings for part in ("--gin", binding)]
        places = ["--data", corpus, "--out", str(out)]
        return ["train", "models/add_fuse_key", *tiny, *more, *places, "--steps", str(steps)]

    return train


@pytest.fixture(scope="session")
def logged():
    """One column of a run's metrics, as far as they are written."""

    def logged(run, name):
        file = Path(run, "metrics.jsonl")
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [json.loads(line).get(name) for line in lines]

    return logged
