"""An output has one writer, and what a killed writer left is cleared away."""

import os
import subprocess
import sys

import pytest

from kh_jax import storage
from kh_jax.corpus import prepare as prepare_module
from kh_jax.corpus.prepare import prepare
from kh_jax.errors import UserError
from kh_jax.storage import locks
from tests import toy

KILLED = """
import os, sys
from kh_jax import storage

out, moment = sys.argv[1:]
replace = os.replace
os.replace = lambda a, b: os._exit(9) if os.path.basename(b) == "last" else replace(a, b)
with storage.new_folder(out, "last") as folder:
    (folder / "old").mkdir()
    (folder / "last").write_text("old")
    if moment == "writing":
        os._exit(9)
"""


def files_in(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*"))


@pytest.mark.parametrize("made", ["before", "meanwhile", "never"])
def test_of_two_prepares_on_one_folder_the_second_is_refused(tmp_path, monkeypatch, made):
    first, second = (toy.write_jsonl(tmp_path / f"{n}.jsonl", toy.stories(n)) for n in (3, 4))
    out, describe = tmp_path / "corpus", prepare_module.describe
    if made == "before":
        out.mkdir()

    def meanwhile(*arguments):
        if made == "meanwhile":
            out.mkdir()
        with pytest.raises(locks.LockHeld, match="Another job is writing"):
            prepare(second, out)
        return describe(*arguments)

    monkeypatch.setattr(prepare_module, "describe", meanwhile)
    assert prepare(first, out).splits == {"train": 3}
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize(("is_there", "moment"), [(False, "writing"), (True, "writing"), (True, "moving")])
def test_the_next_job_clears_what_a_killed_one_left(tmp_path, is_there, moment):
    if is_there:
        (tmp_path / "out").mkdir()
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "out", moment]).returncode == 9
    assert list(tmp_path.rglob("old"))
    with storage.new_folder(tmp_path / "out", "last") as folder:
        (folder / "last").write_text("new")
    assert files_in(tmp_path) == ["out", "out/last"]


def test_a_finished_output_and_a_users_files_are_never_cleared(tmp_path):
    for name, files in {"finished": ["shard", "last"], "added to": ["shard", "notes.partial"]}.items():
        (out := tmp_path / name).mkdir()
        storage.begin_move(out, ["shard", "last"], "last")
        for file in files:
            (out / file).touch()
        with pytest.raises(UserError, match="not empty"), storage.new_folder(out, "last"):
            pass
        assert set(files) < set(os.listdir(out))


def test_only_abandoned_scratch_is_removed(tmp_path):
    kill = "import os, sys, kh_jax.storage as s\nwith s.scratch_folder(sys.argv[1]): os._exit(9)"
    with storage.scratch_folder(tmp_path) as alive:
        subprocess.run([sys.executable, "-c", kill, tmp_path])
        assert len(list(tmp_path.glob("*.partial"))) == 2
        with storage.scratch_folder(tmp_path):
            assert alive.exists()
    assert not files_in(tmp_path)


def test_locking_a_file_clears_its_own_partial_writes(tmp_path):
    own, others = storage.partial_name("a.csv"), storage.partial_name("b.csv")
    for name in (own, others):
        (tmp_path / name).touch()
    with storage.lock_output(tmp_path / "a.csv"):
        pass
    assert files_in(tmp_path) == [others]
