"""The hosts of one job tokenise a corpus together, each on its own disk."""

import pytest

from kh_jax.cli.main import main

pytestmark = pytest.mark.slow

OWN_DISK = """
import os, sys
from kh_jax.data import shards
os.environ["KH_JAX_CACHE"] += os.environ["KH_JAX_PROCESS_ID"]
shards.RECORDS_PER_SHARD, write = 10, shards.write_shard
shards.write_shard = lambda *arguments: print("a shard", file=sys.stderr) or write(*arguments)
"""


def test_two_hosts_take_half_of_the_shards_each(start, train, logged, tmp_path):
    job = start(
        train(tmp_path / "two", steps=10), processes=2, PRELUDE=OWN_DISK, KH_JAX_CACHE=str(tmp_path / "cache")
    ).finish()
    assert [job.text(f"{host}.err").count("a shard") for host in (0, 1)] == [3, 3]
    assert main(train(tmp_path / "one", steps=10)) == 0
    assert logged(tmp_path / "two", "loss") == pytest.approx(logged(tmp_path / "one", "loss"), abs=1e-4)
