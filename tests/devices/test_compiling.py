import os
import subprocess
import sys

import pytest

COUNTING = """
import collections, sys, jax
from kh_jax.cli.main import main
events = collections.Counter()
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.rpartition("/")[2]]))
assert main(sys.argv[1:]) == 0
print(events["compile_requests_use_cache"] - events["cache_hits"], jax.config.jax_compilation_cache_max_size)
"""


@pytest.mark.slow
def test_a_restart_compiles_nothing_and_the_cache_is_bounded(corpus, tiny, tmp_path):
    def train(steps):
        words = ["train", "models/base", *tiny, "--data", corpus, "--out", tmp_path / "run", "--steps", steps]
        variables = os.environ | {"KH_JAX_CACHE": str(tmp_path / "cache")}
        done = subprocess.run(
            [sys.executable, "-c", COUNTING, *map(str, words)], env=variables, capture_output=True
        )
        assert done.returncode == 0, done.stderr
        return [int(word) for word in done.stdout.split()]

    assert train(2)[0] > 1
    (torn := tmp_path / "cache/compiled/torn-cache").write_text("half of it")
    assert train(4) == [0, 4 << 30] and not torn.exists()


ADDING = """
import sys
if sys.argv[1] == "zlib":
    sys.modules["zstandard"] = None
import jax, numpy as np
from kh_jax.devices import compiling
compiling.use_cache()
noise = np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32)
print(np.array_equal(jax.jit(lambda x: x ^ noise)(np.zeros_like(noise)), noise))
"""


@pytest.mark.parametrize("codec", ["zlib", "zstandard"])
def test_a_damaged_program_is_not_run(codec, tmp_path):
    pytest.importorskip(codec)

    def run():
        variables = os.environ | {"KH_JAX_CACHE": str(tmp_path)}
        return subprocess.run(
            [sys.executable, "-c", ADDING, codec], env=variables, capture_output=True, text=True
        )

    assert run().stdout == "True\n"
    # Noise cannot be compressed, so it fills most of the entry as it is.
    (entry,) = tmp_path.glob("compiled/jit__lambda*-cache")
    data = bytearray(entry.read_bytes())
    data[len(data) // 4 :: len(data) // 4] = bytes(
        each ^ 1 for each in data[len(data) // 4 :: len(data) // 4]
    )
    entry.write_bytes(data)
    again = run()
    assert again.stdout == "True\n" and "Error reading persistent compilation cache" in again.stderr
