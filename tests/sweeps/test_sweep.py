import json
import os
import signal
import subprocess
import sys
import time

import pytest

from kh_jax.config.gin_files import SHIPPED_CONFIGS_FOLDER, load_config
from kh_jax.config.sweep_plan import load_sweep
from kh_jax.corpus.prepare import prepare
from kh_jax.corpus.store import Corpus
from kh_jax.data.dataset import Dataset
from kh_jax.errors import UserError
from kh_jax.sweeps.folder import SweepFolder
from kh_jax.sweeps.scheduler import check
from tests import toy


def write_sweep(folder, tiny, variants, *lines):
    common = [*tiny[1::2], "Training.steps=20"]
    settings = [f"Sweep.variants = {variants!r}", f"Sweep.common = {common!r}", "Sweep.k = 3", *lines]
    (folder / "sweep.gin").write_text("\n".join(settings))
    return str(folder / "sweep.gin")


@pytest.mark.parametrize(
    "name", sorted(file.stem for file in (SHIPPED_CONFIGS_FOLDER / "sweeps").glob("*.gin"))
)
def test_shipped_sweeps_load_and_small_ones_give_each_row_the_same_steps(name):
    rows = load_sweep(f"sweeps/{name}").rows
    tables = {"keyphrases": 2, "headlines": 13, "nyt": 8, "duc": 4, "found_keyphrases": 3}
    systems = {"tuned_nyt": 9, "tuned_headlines": 2, "claim_keyphrases": 3, "claim_coarse_to_fine": 3}.get(
        name
    ) or tables[name.partition("_")[2]]
    assert len({row.variant for row in rows}) == systems
    if not name.startswith("paper"):
        assert len({(row.config.training.steps, row.config.training.batch_size) for row in rows}) == 1


def test_rows_are_variants_by_grid_by_seeds_and_share_what_only_decoding_sets_apart(tmp_path, tiny):
    variants = {"a": ["models/base"], "b": ["models/base_diverse"], "c": ["models/key", "Training.steps=7"]}
    file = write_sweep(
        tmp_path,
        tiny,
        variants,
        "Sweep.grid = {'Schedule.learning_rate': [0.1, 0.2]}",
        "Sweep.seeds_of = {'a': [0, 1]}",
    )
    rows = load_sweep(file).rows
    assert [(r.variant, r.config.schedule.learning_rate, r.config.training.seed) for r in rows[:5]] == [
        ("a", 0.1, 0),
        ("a", 0.1, 1),
        ("a", 0.2, 0),
        ("a", 0.2, 1),
        ("b", 0.1, 0),
    ]
    assert len({row.name for row in rows}) == 8 and len({row.run for row in rows}) == 6
    assert rows[-1].config.training.steps == 7
    rescored, retrained = (load_sweep(file, [change]).rows[0] for change in ("Sweep.k=1", "Training.steps=9"))
    assert (
        rescored.run == rows[0].run != retrained.run
        and len({rescored.name, retrained.name, rows[0].name}) == 3
    )


@pytest.mark.parametrize(
    ("last", "line", "message"),
    [
        (["models/bsae"], "", "z: There is no config or file 'models/bsae'"),
        (["models/base", "Optimizer.frozen=['x']"], "", "z: Optimizer.frozen: no weight matches"),
        (["models/base"], "Sweep.sedes = [1]", "Did you mean 'seeds'"),
        (["models/base"], "Sweep.seeds = 3", "must be a list"),
        (
            ["models/base"],
            "Sweep.baseline = 'y'",
            "no variant or row 'y' to be the baseline. Choose from 'a', 'z'",
        ),
        (["models/base", "Backbone.pretrained=True"], "", "has neither model.safetensors"),
        (["models/base", "Training.seed = 3"], "", "List the seeds in Sweep.seeds"),
        (["models/base"], "Sweep.grid = {'Training.seed': [1, 2]}", "List the seeds in Sweep.seeds"),
        (["models/base"], "Sweep.grid = {'Schedule.learning_rate': [1e-3, 0.001]}", "same value twice"),
        (["models/base"], "Sweep.seeds_of = {'a': [0], \"a\": [1]}", 'line 4: "a" is listed twice'),
    ],
)
def test_every_config_is_checked_first(kh, tmp_path, tiny, corpus, last, line, message):
    file = write_sweep(tmp_path, tiny, {"a": ["models/base"], "z": last}, line)
    assert (
        message in kh("sweep", file, "--data", corpus, "--out", tmp_path / "out", "--dry-run", status=2).err
    )


def test_the_check_reads_glove_and_a_real_run_checks_the_devices(tmp_path, tiny, corpus):
    file = tmp_path / "glove.gin"
    recipe = ["models/seass", "sizes/recurrent_small", f"WordVocabulary.glove='{tmp_path / 'none.txt'}'"]
    file.write_text(f"Sweep.variants = { {'a': recipe} }")
    with pytest.raises(UserError, match="a: Cannot read the GloVe file"):
        check(load_sweep(str(file)), Dataset(corpus), SweepFolder("absent"))
    plan = load_sweep(write_sweep(tmp_path, tiny, {"wide": ["models/base", "Mesh.fsdp=3"]}))
    check(plan, Dataset(corpus), SweepFolder("absent"))
    with pytest.raises(UserError, match=r"wide: .*Mesh.fsdp"):
        check(plan, Dataset(corpus), SweepFolder("absent"), on_these_devices=True)


@pytest.mark.parametrize(
    ("common", "variant"),
    [
        (["sizes/bert_tiny"], ["models/key", "schedules/vaswani"]),
        (["schedules/vaswani"], ["models/key", "sizes/bert_tiny"]),
        (
            ["models/base", "sizes/bert_tiny", "schedules/transformer_base"],
            ["models/key", "schedules/vaswani"],
        ),
    ],
)
def test_a_variant_may_choose_the_model_the_size_or_the_schedule(tmp_path, common, variant):
    file = tmp_path / "sweep.gin"
    file.write_text(f"Sweep.common = {common}\nSweep.variants = { {'a': variant} }")
    (row,) = load_sweep(str(file)).rows
    assert row.config == load_config(["models/key", "sizes/bert_tiny", "schedules/vaswani"])


def test_twins_get_a_warning(kh, tmp_path, tiny, corpus):
    file = write_sweep(tmp_path, tiny, {"a": ["models/base"], "b": ["models/base", "Training.steps=20"]})
    said = kh("sweep", file, "--data", corpus, "--out", tmp_path / "out", "--dry-run").err
    assert "b has the same settings as a" in said


def test_a_row_is_done_again_for_a_changed_keyphrase_run_and_not_for_more_checkpoints(tmp_path, tiny):
    finder = tmp_path / "finder"
    (finder / "checkpoints" / "10").mkdir(parents=True)
    (finder / "config.gin").write_text("Training.seed = 0")
    file = write_sweep(tmp_path, tiny, {"a": ["models/key"]}, f"Sweep.keyphrases = '{finder}'")
    rows = [*load_sweep(file).rows]
    assert load_sweep(file, ["Training.save_every=3", "Training.log_every=3"]).rows[0].name == rows[0].name
    (finder / "config.gin").write_text("Training.seed = 1")
    rows += load_sweep(file).rows
    (finder / "checkpoints" / "20").mkdir()
    rows += load_sweep(file).rows
    assert len({row.name for row in rows}) == 3 and len({row.run for row in rows}) == 1


def test_a_users_folder_is_left_alone(kh, tmp_path, tiny, corpus):
    file = write_sweep(tmp_path, tiny, {"a": ["models/base"]})
    assert "is not a sweep" in kh("sweep", file, "--data", corpus, "--out", tmp_path, status=2).err
    assert os.listdir(tmp_path) == ["sweep.gin"]


DIVERGING = ["models/base", "Schedule.learning_rate=1e30", "Training.max_bad_steps=2"]


@pytest.mark.slow
def test_a_killed_sweep_repeats_no_finished_run_and_outlives_a_failed_one(tmp_path, tiny, corpus):
    variants = {
        "first": ["models/base"],
        "bad": DIVERGING,
        "last": ["models/base", "Schedule.learning_rate=3e-3"],
    }
    out = tmp_path / "out"
    command = [
        sys.executable,
        "-m",
        "kh_jax",
        "sweep",
        write_sweep(tmp_path, tiny, variants),
        "--data",
        corpus,
        "--out",
        out,
    ]
    sweep = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    while not list(out.glob("runs/bad-*/metrics.jsonl")):
        assert sweep.poll() is None
        time.sleep(0.05)
    sweep.send_signal(signal.SIGKILL)
    sweep.wait()

    def stamps():
        return {
            file: file.stat().st_mtime_ns
            for file in (*out.glob("runs/first-*/**/*"), *out.glob("results/first-*"))
        }

    before = stamps()
    again = subprocess.run([*command, "--jobs", "2"], capture_output=True, text=True)
    assert again.returncode == 2 and "1 of 3 rows failed" in again.stderr and "not finite" in again.stderr
    assert "1 of 3 rows are finished already" in again.stderr and stamps() == before
    assert [line.split()[1] for line in again.stdout.splitlines()[2:4]] == ["first", "last"]


@pytest.mark.slow
def test_a_sweep_runs_through_a_launcher_on_two_hosts_and_scores_the_long_articles(tmp_path, tiny):
    # The long toy stories are near-duplicates of each other, which would keep them all in training.
    stories = toy.write_jsonl(tmp_path / "stories.jsonl", toy.stories(59))
    corpus = prepare(stories, tmp_path / "corpus", validation_size=8, allow_near_duplicates=True).location
    file = write_sweep(tmp_path, tiny, {"bad": DIVERGING, "good": ["models/base"]}, "Sweep.least_words = 22")
    job = ["sweep", file, "--data", corpus, "--out", tmp_path / "out"]
    launch = [sys.executable, "-m", "kh_jax", "launch", "local", "--processes", "2", "--"]
    done = subprocess.run([*launch, *job], capture_output=True, text=True)
    assert done.returncode == 2 and "1 of 2 rows failed" in done.stderr, done.stderr
    (good,) = (tmp_path / "out").glob("results/good-*")
    lengths = [len(record.article.split()) for record in Corpus.open(corpus).records("validation")]
    assert json.loads(good.read_text())["scores"]["articles"] == sum(n >= 22 for n in lengths) < len(lengths)


def test_a_huge_grid_is_refused_before_any_row_is_made(tmp_path, monkeypatch):
    grid = {
        f"Training.{name}": list(range(1, 60)) for name in ("steps", "log_every", "save_every", "patience")
    }
    (tmp_path / "huge.gin").write_text(f"Sweep.variants = {{'A': ['models/base']}}\nSweep.grid = {grid}")
    monkeypatch.setattr("kh_jax.config.sweep_plan.load_config", None)
    with pytest.raises(UserError, match="over 1000 runs"):
        load_sweep(str(tmp_path / "huge.gin"))
