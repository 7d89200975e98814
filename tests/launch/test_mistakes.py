"""A mistake is refused before anything is submitted or paid for."""

import shlex
from pathlib import Path

import pytest

from kh_jax.cli.main import main

TRAIN = "train models/base --data gs://b/corpus --out gs://b/run"
TPU = "tpu --no-preflight --name job --zone z --hardware v5e-16"
GKE = "gke --no-preflight --name job --image i --hardware v5e-16"


def launch(line):
    try:
        return main(["launch", *shlex.split(line)])
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("local", "Say what to run"),
        ("local -- trian", "Did you mean 'train'?"),
        ("slurm -- launch local", "not a command to launch"),
        (f"slurm -- {TRAIN} --stpes 2", "unrecognized arguments: --stpes"),
        (f"local --processes 0 -- {TRAIN}", "at least 1"),
        ("local --processes 2 -- summarize -", "Standard input"),
        ("slurm -- generate run", "Standard input"),
        (f"{TPU} -- evaluate run --data gs://b/c", "will not have run"),
        (f"slurm --sbatch gpu -- {TRAIN}", "not an option"),
        (f"tpu --name job --zone z -- {TRAIN}", "--hardware"),
        (f"{TPU} --name My_Job -- {TRAIN}", "cannot name a job"),
        (f"{GKE} --name {'a' * 41} -- {TRAIN}", "cannot name a job"),
        (f"{TPU} --hardware v5e-12 -- {TRAIN}", "1, 4, 8, 16"),
        (f"{TPU} --hardware v5 -- {TRAIN}", "Unknown hardware"),
        (f"{TPU} --hardware h100-8 -- {TRAIN}", "no GPUs"),
        (f"{GKE} --hardware h100-12 -- {TRAIN}", "multiple of 8"),
        (f"{GKE} --hardware h100-8 --slices 2 -- {TRAIN}", "--slices is for TPUs"),
        (f"{GKE} --hardware v5e-4 --slices 2 -- {TRAIN}", "several hosts"),
        (f"{TPU} --env NOTE -- {TRAIN}", "NOTE is not set here"),
        (f"slurm --env A=b --sbatch=--export=NONE -- {TRAIN}", "cuts off"),
        (f"{TPU} --max-hours 0 -- {TRAIN}", "above 0"),
        (f"{TPU} --gcloud=--metadata=startup-script=x -- {TRAIN}", "--no-watchdog"),
        (f"{TPU} -- {TRAIN} --out run", "deleted with the job"),
        (f"{GKE} -- {TRAIN} --out /tmp/run", "deleted with the job"),
        (f"{TPU} -- {TRAIN} --data corpus", "will not have corpus"),
        (f"{TPU} --include . -- {TRAIN} --data ../corpus", "will not have ../corpus"),
        (f"{TPU} -- train mine.gin --data gs://b/c --out gs://b/r", "will not have mine.gin"),
        (f"{TPU} --include gone.gin -- {TRAIN}", "no such file"),
        (f"{TPU} --include .. -- {TRAIN}", "inside the current folder"),
        (f"{GKE} --include mine.gin -- {TRAIN}", "needs --build"),
        (f"{TPU} --hardware tpu7x-16 -- {TRAIN}", "Only GKE offers"),
        (f"{GKE} --volume data -- {TRAIN}", "CLAIM:/PATH"),
        (f"{GKE} --volume data:/data -- {TRAIN} --out /data/../run", "deleted with the job"),
        (f"slurm --parallel 2 -- {TRAIN}", "divides a sweep's runs"),
        ("local --parallel 2 --processes 2 -- sweep s --data c --out o", "Give one"),
    ],
)
def test_mistakes_are_named(stand_ins, capsys, line, message):
    Path("mine.gin").touch()
    assert launch(line) == 2
    assert message in capsys.readouterr().err
    assert not list((stand_ins.folder / "calls").iterdir())
    assert stand_ins.attempts() == 0


def test_included_inputs_are_accepted(stand_ins):
    Path("in/corpus").mkdir(parents=True)
    Path("in/a.gin").touch()
    Path("in/corpus/corpus.json").touch()
    assert launch(f"{TPU} --include in/ --dry-run -- train ./in/a.gin --data in/corpus --out gs://b/r") == 0
    assert launch(f"{TPU} --include in/ --dry-run -- prepare 'in/*/*.json' --out gs://b/c") == 0


@pytest.mark.parametrize(
    ("system", "program"), [("slurm --no-preflight", "sbatch"), (TPU, "gcloud"), (GKE, "kubectl")]
)
def test_only_a_real_launch_needs_the_program(stand_ins, capsys, system, program):
    (stand_ins.bin / program).unlink()
    assert launch(f"{system} --dry-run -- {TRAIN}") == 0
    assert launch(f"{system} -- {TRAIN}") == 2
    assert f"{program} is not on PATH" in capsys.readouterr().err


def test_a_corpus_that_git_ignores_in_part_is_not_sent_in_part(stand_ins, capsys):
    Path("corpus").mkdir()
    for name, text in (("corpus/corpus.json", ""), ("corpus/idf.bin", ""), (".gitignore", "*.bin")):
        Path(name).write_text(text)
    assert launch(f"{TPU} --include . --dry-run -- {TRAIN} --data corpus") == 2
    assert "will not have corpus/idf.bin" in capsys.readouterr().err
