"""A job is resolved for its hardware before anything is asked for."""

import shlex
import shutil
import threading
from pathlib import Path

import pytest

from kh_jax.backbones import hub
from kh_jax.errors import TransientError
from tests import toy
from tests.test_manual import PAGES, commands

TPU = "tpu --name job --zone z --hardware v5e-16"
BASE = "train models/base sizes/bert_tiny"
REMOTE = "--data gs://b/corpus --out gs://b/run"
HERE = "--data corpus --out new"
SWEEP = "Sweep.variants = {'A': ['models/base', 'sizes/bert_tiny'], 'B': ['models/key', %s]}"


@pytest.fixture
def launch(kh, stand_ins, bucket, corpus, tiny_bert, tiny_t5, monkeypatch):
    """Tiny models stand in for the Hub's, with room for any recipe's lengths."""
    bert = shutil.copytree(tiny_bert, bucket / "bert")
    (bert / "config.json").write_text((bert / "config.json").read_text().replace(": 128", ": 512"))
    find = hub.find_file
    monkeypatch.setattr(
        hub,
        "find_file",
        lambda name, file: find(name if name[0] in "./" else tiny_t5 if "t5" in name else str(bert), file),
    )
    for place in (bucket / "b/corpus", bucket / "BUCKET/corpus", "corpus"):
        shutil.copytree(corpus, place)

    def launch(line, status=0):
        return kh("launch", *(shlex.split(line) if isinstance(line, str) else line), status=status).err

    return launch


def test_tokenising_ahead_is_advised_for_a_large_corpus_with_no_shared_cache(launch, monkeypatch):
    job = f"--dry-run -- {BASE} {REMOTE}"
    assert "kh-jax cache" not in launch(f"{TPU} {job}")
    monkeypatch.setattr("kh_jax.launch.preflight._MIN_ROWS_TO_ADVISE_CACHE", 48)
    assert "kh-jax cache" in launch(f"{TPU} {job}")
    assert "kh-jax cache" not in launch(f"{TPU} --env KH_JAX_CACHE=gs://b/cache {job}")


def test_every_launch_in_the_manual_passes(launch, stand_ins):
    found = [
        command for page in PAGES for command in commands(page) if command[0] == "launch" and "--" in command
    ]
    assert len(found) >= 6
    for _, system, *rest in found:
        stderr = launch([system, "--dry-run", *rest])
        assert "Not checked" not in stderr or "--volume" in rest, stderr
    assert not list((stand_ins.folder / "calls").iterdir())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{TPU} -- train models/add_fuse_key {REMOTE}", "No size was chosen"),
        (f"{TPU} --dry-run -- train sizes/bert_tiny {REMOTE}", "No model was chosen"),
        (f"{TPU} -- train models/add_fuze {REMOTE}", "Did you mean 'models/add_fuse'"),
        (f"{TPU} -- {BASE} {REMOTE} --gin Training.batchsize=8", "no setting 'Training.batchsize'"),
        (f"{TPU} -- {BASE} {REMOTE} --gin Training.steps=1.5", "must be a whole number"),
        (f"{TPU} -- {BASE} {REMOTE} --gin Training.batch_size=24", "cannot be split over 16 devices"),
        (f"{TPU} --slices 4 -- {BASE} {REMOTE} --gin Training.batch_size=32", "cannot be split over 64"),
        (f"{TPU} -- {BASE} {REMOTE} --gin Mesh.fsdp=3", "does not divide the 16 devices"),
        (f"{TPU} --slices 2 -- {BASE} {REMOTE} --gin Mesh.fsdp=32", "16 devices of a slice"),
        (f"{TPU} -- {BASE} {REMOTE} --gin Mesh.pmap=True", "runs on one host"),
        (f"{TPU} -- {BASE} {REMOTE} --gin Features.source_length=900", "has 512 positions"),
        (f"{TPU} -- {BASE} {REMOTE} --gin \"Backbone.activation='gulu'\"", "activation 'gulu'"),
        (f"{TPU} -- {BASE} --data gs://b/corpse --out gs://b/run", "is not a kh_jax corpus"),
        (f"{TPU} -- {BASE} --data gs://b/corpus --out gs://b/corpus", "is not a run"),
        (f"{TPU} -- {BASE} --out gs://b/run", "Give a corpus"),
        (f"{TPU} --include outer.gin -- train outer.gin {REMOTE}", "will not have inner.gin"),
        (f"{TPU} -- {BASE} {REMOTE} --gin \"Backbone.name='corpus'\"", "will not have corpus"),
        (f"{TPU} -- {BASE} {REMOTE} --init-from gs://b/earlier", "no run or export at gs://b/earlier"),
        (f"slurm --nodes 3 --gpus-per-node 8 -- {BASE} {HERE}", "cannot be split over 24"),
        (f"slurm -- {BASE} --data corpus --out outer.gin/run", "is not a folder"),
        (f"slurm -- {BASE} {HERE} --gin 'import absent_module'", "absent_module"),
        ("slurm -- evaluate absent --data corpus", "no run or export"),
        ("slurm -- prepare absent.csv --out new", "absent.csv does not exist"),
        (f"local --processes 5 -- {BASE} {HERE}", "cannot be split over 5"),
        (f"slurm --parallel 2 -- sweep sizeless.gin {HERE}", "B: No size was chosen"),
        ("slurm -- sweep sound.gin --data corpus --out corpus", "not a sweep"),
    ],
)
def test_mistakes_are_refused_by_name(launch, stand_ins, line, message):
    Path("outer.gin").write_text('include "inner.gin"')
    Path("inner.gin").write_text('include "models/base.gin"\ninclude "sizes/bert_tiny.gin"')
    Path("sizeless.gin").write_text(SWEEP % "")
    Path("sound.gin").write_text(SWEEP % "'sizes/bert_tiny'")
    assert message in launch(line, status=2)
    assert (
        not list((stand_ins.folder / "calls").iterdir())
        and not stand_ins.attempts()
        and not Path("new").exists()
    )


def test_a_run_that_could_not_resume_is_refused(launch, trained_run, corpus, tiny):
    line = [
        "slurm",
        "--dry-run",
        "--",
        "train",
        "models/add_fuse_key",
        *tiny,
        "--data",
        corpus,
        "--out",
        trained_run,
    ]
    assert not launch(line)
    assert "Training.seed was 0 and is now 1" in launch([*line, "--seed", "1"], status=2)


def test_a_job_that_may_not_fit_is_warned_of(launch):
    line = f"gke --name job --image i --hardware l4-1 --dry-run -- {BASE} {REMOTE}"
    assert not launch(line)
    assert "Training.microbatches" in launch(f"{line} --gin Training.batch_size=65536")


def test_what_is_unreachable_is_skipped_with_a_warning(launch, monkeypatch):
    def unreachable(*_):
        raise TransientError("No route.")

    answered = threading.Event()
    monkeypatch.setattr(hub, "find_file", unreachable)
    monkeypatch.setattr("kh_jax.training.run_folder.is_run", lambda _: not answered.wait(60))
    monkeypatch.setattr("kh_jax.launch.preflight.TIMEOUT_SECONDS", 1)
    stderr = launch(f"{TPU} --dry-run -- {BASE} {REMOTE}")
    answered.set()
    assert stderr.count("Not checked") == 2 and "gs://b" in stderr and "Hugging Face Hub" in stderr
    assert "16 devices" in launch(f"{TPU} -- {BASE} {REMOTE} --gin Training.batch_size=8", status=2)
    mounted = "gke --name job --image i --hardware h100-8 --volume v:/mnt --dry-run"
    mounted += f" -- {BASE} --data /mnt/c --out /mnt/r"
    assert "/mnt/c, which only the hosts have" in launch(mounted)


def test_a_corpus_without_keyphrases_is_refused_for_a_model_that_reads_them(kh, launch):
    kh("prepare", toy.write_jsonl(Path("a.jsonl"), toy.stories(40)), "--out", "bare", "--keyphrases", "none")
    assert "needs keyphrases" in launch(
        "slurm -- train models/key sizes/bert_tiny --data bare --out new", status=2
    )
