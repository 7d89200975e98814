"""The `fit` command: from files of articles to an exported model in one call.

It prepares a corpus, trains a keyphrase tagger and a headline model with recipes that suit the hardware, and
exports the two together. A recipe is the name of a gin config, with a list of bindings.
"""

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
from kh_jax.text.stand_ins import StandIns, unencodable_message
from kh_jax.training.loop import StopReason
from kh_jax.training.run_folder import is_run
from kh_jax.training.train import train

# Limits on the number of training examples on a CPU: the headline model's, by compute dtype, and the
# tagger's. Flan-T5-base reaches its limit in about five minutes on two cores. A CPU that supports bfloat16
# is twice as fast.
_CPU_EXAMPLES, _CPU_TAGGER_EXAMPLES = {"bfloat16": 2160, "float32": 1080}, 20_000
_MIN_CPU_MEMORY = 15 * 10**9
# The examples in one device's microbatch, at full article length. With this many, `kh-jax plan` estimates
# 6 GB of memory on each of eight H100s.
_EXAMPLES_PER_DEVICE = 4
_INPUTS_FILE = "inputs.json"

log = logging.getLogger(__name__)


def fit(
    files: Sequence[str],
    out: storage.PathLike,
    *,
    steps: int | None = None,
    options: ReadOptions | None = None,
    language: str | None = None,
) -> Any:
    """Trains on `files`, and writes the export `out`.

    Returns the working folder beside `out`, which holds the corpus and the two runs. Whatever an earlier call
    finished there is reused.
    """
    target = storage.check_new_folder(out)
    work_dir = target.parent / f"{target.name}.training"
    start_jax_on_one_host(work_dir)
    log.info("1/4 Preparing the articles.")
    corpus = _prepare_or_reuse_corpus(files, work_dir, options or ReadOptions(), language)
    run = train_models(corpus, work_dir, steps)
    log.info("\n4/4 Exporting the model.")
    write_export(read_model(run), out)
    return work_dir


def start_jax_on_one_host(work_dir: Any) -> None:
    """Checks that the working folder can be written, starts JAX, and refuses a job with several hosts."""
    if work_dir.is_file():
        raise UserError(f"{work_dir} is a file. Choose another --out.")
    storage.check_local_folder(work_dir)
    process.start()
    if jax.process_count() > 1:
        raise UserError("This command uses one host. For several, launch `train` on a prepared corpus.")


def _prepare_or_reuse_corpus(
    files: Sequence[str], work_dir: Any, options: ReadOptions, language: str | None
) -> Corpus:
    """Prepares the corpus in `work_dir`, or opens the one there if it came from the same files and flags."""
    paths = [source.location for source in find_sources(files, options.format)]
    # The working folder may be inside a folder of articles, and its files are not input.
    work_prefix = os.path.abspath(work_dir) + os.sep
    paths = [path for path in paths if not os.path.abspath(path).startswith(work_prefix)]
    for path in paths:
        if not storage.path(path).is_file():
            raise UserError(f"`fit` reads files, so that it can go on after a stop. Save {path!r} to one.")
    inputs = {
        "files": [checksums.digest(storage.path(path)) for path in paths],
        "flags": repr((options, language)),
    }
    if not is_corpus(work_dir / "corpus"):
        work_dir.mkdir(parents=True, exist_ok=True)
        storage.write_json(work_dir / _INPUTS_FILE, inputs)
        return prepare(paths, work_dir / "corpus", options=options, language=language)
    if not (work_dir / _INPUTS_FILE).exists() or json.loads((work_dir / _INPUTS_FILE).read_bytes()) != inputs:
        raise UserError(
            f"{work_dir} was begun with other files or flags. Give those, choose another --out, or remove it."
        )
    return Corpus.open(work_dir / "corpus")


def train_models(corpus: Corpus, work_dir: Any, steps: int | None = None) -> Any:
    """Trains the keyphrase tagger in `work_dir`/tagger, and the headline model in `work_dir`/run.

    Returns the headline model's run, with an export of the tagger inside it.
    """
    tagger, run = work_dir / "tagger", work_dir / "run"
    tagger_recipe, headline_recipe = recipes(corpus.splits["train"], jax.devices(), _memory_bytes())
    if not is_run(run):
        _check_tokenizer_coverage(corpus, load_config([headline_recipe[0]]))
    log.info("\n2/4 Training a tagger to find keyphrases.")
    _train(tagger_recipe, [], tagger, corpus)
    log.info("\n3/4 Fine-tuning Flan-T5 to write headlines.")
    _train(headline_recipe, [f"Training.steps = {steps}"] if steps else [], run, corpus)
    if not (run / KEYPHRASE_MODEL).exists():
        write_export(read_model(tagger), run / KEYPHRASE_MODEL)
    return run


def _memory_bytes() -> int:
    """Returns the machine's memory, or the container's limit if that is lower."""
    file = Path("/sys/fs/cgroup/memory.max")
    limit = file.read_text().strip() if file.exists() else ""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(total, int(limit)) if limit.isdecimal() else total


def _check_tokenizer_coverage(corpus: Corpus, config: Config) -> None:
    """Raises before any training if the backbone's tokenizer cannot encode most of the articles' letters."""
    assert config.backbone
    unencodable_share = StandIns(read_tokenizer(config.backbone.name)).unencodable_share
    if unencodable_share(" ".join(record.article[:200] for record in corpus.records("train")[:100])) > 0.5:
        raise UserError(
            f"{unencodable_message(config.backbone.name, 'these articles')} To change the backbone, use "
            f"`kh-jax train` with --data {corpus.location}."
        )


def recipes(examples: int, devices: Sequence[Any], memory: int) -> list[tuple[str, list[str]]]:
    """Returns the (gin config, bindings) of the tagger and of the headline model, for this hardware.

    `examples` is the size of the training split, and `memory` is the machine's memory in bytes.
    """
    dtype = precision.compute_dtype("auto", devices)
    if devices[0].platform == "cpu":
        is_small = memory < _MIN_CPU_MEMORY
        if is_small:
            log.warning(
                "Flan-T5-base can need 15 GB of memory, so this trains Flan-T5-small, which errs more."
            )
        # Flan-T5-small is faster, so its limit on examples is three times as high.
        epochs = min(1, _CPU_EXAMPLES[dtype] * (3 if is_small else 1) / examples)
        return [
            ("runs/keyphrases", [f"Training.epochs = {min(3, _CPU_TAGGER_EXAMPLES / examples)}"]),
            (
                "runs/small_headlines" if is_small else "runs/headlines",
                [f"Training.epochs = {epochs}", "Training.validation_examples = 32"],
            ),
        ]
    rows = _EXAMPLES_PER_DEVICE * len(devices)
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
    """Trains one recipe. A started run keeps its stored config, so that it can resume on other hardware."""
    name, recipe_bindings = (str(out / RUN_CONFIG), []) if is_run(out) else recipe
    config = load_config([name], [*recipe_bindings, *bindings])
    if train(config, out, Dataset(corpus.location)) >= StopReason.INTERRUPTED:  # Or TERMINATED.
        raise KeyboardInterrupt
