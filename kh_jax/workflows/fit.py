"""From a file of articles to a model in one call: a corpus, a tagger, a headline model and an export."""

import json
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from kh_jax import storage
from kh_jax.backbones.tokenizers import read_tokenizer
from kh_jax.config.gin_files import load_config
from kh_jax.config.sections import Config
from kh_jax.corpus.prepare import prepare
from kh_jax.corpus.store import Corpus
from kh_jax.data.dataset import Dataset
from kh_jax.devices import precision, process
from kh_jax.errors import UserError
from kh_jax.export.native import write_export
from kh_jax.inference.saved_model import read_model
from kh_jax.reading.locations import find_sources
from kh_jax.reading.rows import ReadOptions
from kh_jax.storage import checksums
from kh_jax.storage.file_names import KEYPHRASE_MODEL, RUN_CONFIG, is_corpus
from kh_jax.text.stand_ins import StandIns, lacking_message
from kh_jax.training.loop import Ending
from kh_jax.training.run_folder import is_run
from kh_jax.training.train import train

# The most rows of the corpus that a CPU goes through for each model. Flan-T5-base's take about five
# minutes on two cores, which are twice as fast if they have bfloat16.
_CPU_EXAMPLES, _CPU_TAGGER_EXAMPLES = {"bfloat16": 2160, "float32": 1080}, 20_000
_LEAST_CPU_MEMORY = 15 * 10**9
# Whole articles in a device's microbatch. `plan` gives 6 GB a device for that on eight H100s.
_ACCELERATOR_ROWS = 4
_INPUTS = "inputs.json"

log = logging.getLogger(__name__)


def fit(
    files: Sequence[str],
    out: storage.PathLike,
    *,
    steps: int | None = None,
    options: ReadOptions | None = None,
    language: str | None = None,
) -> Any:
    """Writes the export `out`, and returns the folder beside it that holds the corpus and the two runs.
    Whatever an earlier call finished there is used again."""
    target = storage.check_new_folder(out)
    work = target.parent / f"{target.name}.training"
    start(work)
    log.info("1/4 Preparing the articles.")
    corpus = _corpus(files, work, options or ReadOptions(), language)
    run = train_models(corpus, work, steps)
    log.info("\n4/4 Exporting the model.")
    write_export(read_model(run), out)
    return work


def start(work: Any) -> None:
    if work.is_file():
        raise UserError(f"{work} is a file. Choose another --out.")
    storage.check_local_folder(work)
    process.start()
    if jax.process_count() > 1:
        raise UserError("This command uses one host. For several, launch `train` on a prepared corpus.")


def _corpus(files: Sequence[str], work: Any, options: ReadOptions, language: str | None) -> Corpus:
    """A corpus that is there must have come from these very files."""
    places = [source.location for source in find_sources(files, options.format)]
    own = os.path.abspath(work) + os.sep  # It may lie inside a folder of articles.
    places = [place for place in places if not os.path.abspath(place).startswith(own)]
    for place in places:
        if not storage.path(place).is_file():
            raise UserError(f"`fit` reads files, so that it can go on after a stop. Save {place!r} to one.")
    inputs = {
        "files": [checksums.digest(storage.path(place)) for place in places],
        "flags": repr((options, language)),
    }
    if not is_corpus(work / "corpus"):
        work.mkdir(parents=True, exist_ok=True)
        storage.write_json(work / _INPUTS, inputs)
        return prepare(places, work / "corpus", options=options, language=language)
    if not (work / _INPUTS).exists() or json.loads((work / _INPUTS).read_bytes()) != inputs:
        raise UserError(
            f"{work} was begun with other files or flags. Give those, choose another --out, or remove it."
        )
    return Corpus.open(work / "corpus")


def train_models(corpus: Corpus, work: Any, steps: int | None = None) -> Any:
    """Trains `work`/tagger and `work`/run, and returns the second, which then carries the first."""
    tagger, run = work / "tagger", work / "run"
    tagger_recipe, headline_recipe = recipes(corpus.splits["train"], jax.devices(), _memory())
    if not is_run(run):
        _check_script(corpus, load_config([headline_recipe[0]]))
    log.info("\n2/4 Training a tagger to find keyphrases.")
    _train(tagger_recipe, [], tagger, corpus)
    log.info("\n3/4 Fine-tuning Flan-T5 to write headlines.")
    _train(headline_recipe, [f"Training.steps = {steps}"] if steps else [], run, corpus)
    if not (run / KEYPHRASE_MODEL).exists():
        write_export(read_model(tagger), run / KEYPHRASE_MODEL)
    return run


def _memory() -> int:
    """In bytes: the machine's, or its container's if that is less."""
    file = Path("/sys/fs/cgroup/memory.max")
    limit = file.read_text().strip() if file.exists() else ""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(total, int(limit)) if limit.isdecimal() else total


def _check_script(corpus: Corpus, config: Config) -> None:
    """Before the tagger is trained in vain."""
    assert config.backbone
    lacking_share = StandIns(read_tokenizer(config.backbone.name)).lacking_share
    if lacking_share(" ".join(record.article[:200] for record in corpus.records("train")[:100])) > 0.5:
        raise UserError(
            f"{lacking_message(config.backbone.name, 'these articles')} For that, use `kh-jax train` with "
            f"--data {corpus.location}."
        )


def recipes(examples: int, devices: Sequence[Any], memory: int) -> list[tuple[str, list[str]]]:
    """The config and the bindings of the tagger, then of the headline model, for this hardware.
    `memory` is the machine's, in bytes."""
    dtype = precision.compute_dtype("auto", devices)
    if devices[0].platform == "cpu":
        is_small = memory < _LEAST_CPU_MEMORY
        if is_small:
            log.warning(
                "Flan-T5-base can need 15 GB of memory, so this trains Flan-T5-small, which errs more."
            )
        epochs = min(1, _CPU_EXAMPLES[dtype] * (3 if is_small else 1) / examples)
        return [
            ("runs/keyphrases", [f"Training.epochs = {min(3, _CPU_TAGGER_EXAMPLES / examples)}"]),
            (
                "runs/small_headlines" if is_small else "runs/headlines",
                [f"Training.epochs = {epochs}", "Training.validation_examples = 32"],
            ),
        ]
    rows = _ACCELERATOR_ROWS * len(devices)
    microbatches = math.ceil(load_config(["runs/accelerator_headlines"]).training.batch_size / rows)
    batch = [f"Training.microbatches = {microbatches}", f"Training.batch_size = {microbatches * rows}"]
    tagger_batch = math.ceil(load_config(["runs/keyphrases"]).training.batch_size / len(devices)) * len(
        devices
    )
    return [
        ("runs/keyphrases", [f"Training.batch_size = {tagger_batch}"]),
        ("runs/accelerator_headlines", [*batch, f"Training.dtype = {dtype!r}"]),
    ]


def _train(recipe: tuple[str, list[str]], bindings: list[str], out: Any, corpus: Corpus) -> None:
    """A run that has begun keeps its own settings, so that it can go on with other hardware."""
    name, own = (str(out / RUN_CONFIG), []) if is_run(out) else recipe
    config: Config = load_config([name], [*own, *bindings])
    if train(config, out, Dataset(corpus.location)) >= Ending.INTERRUPTED:
        raise KeyboardInterrupt
