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
