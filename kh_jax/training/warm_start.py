"""Initialises a new run from a source model: another run, an export or a Tensor2Tensor training folder."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from kh_jax import storage
from kh_jax.backbones.tensor2tensor_folder import read_checkpoint
from kh_jax.backbones.tokenizers import read_tokenizer
from kh_jax.backbones.weights import read_weights
from kh_jax.config.gin_files import load_config
from kh_jax.config.resolve import resolve, vocabulary_of
from kh_jax.config.sections import Config
from kh_jax.errors import UserError
from kh_jax.models.interface import Execution
from kh_jax.models.parameters import AbstractModel, Weights
from kh_jax.text.tokenizer import Tokenizer
from kh_jax.training.pretrained_weights import pretrained_weights

log = logging.getLogger(__name__)


class SourceModel(NamedTuple):
    """A trained model that has been read from storage. `moments` holds Adam's first and second moments, by
    weight name. If they are present, the new run continues from `step`, with the same optimiser state and the
    learning rate schedule at that step."""

    config: Config
    tokenizer: Tokenizer
    weights: Weights
    step: int
    moments: tuple[Weights, Weights] | None = None


class LazySourceModel(NamedTuple):
    """A lazily read model that a run starts from, or uses as its teacher. `read` is called only if the run
    has no checkpoint yet, so resuming does not need that model."""

    location: str
    read: Callable[[], SourceModel]

    @property
    def name(self) -> str:
        return storage.path(self.location).name


def warm_start_tokenizer(start: LazySourceModel, config: Config) -> Tokenizer:
    """Returns the source model's tokenizer, and raises if `config` describes another vocabulary. The new run
    must keep that tokenizer, because the rows of an embedding table mean nothing in another vocabulary."""
    source = start.read()
    if config.backbone and source.config.backbone:
        same_tokens = config.backbone.name == source.config.backbone.name or (
            read_tokenizer(config.backbone.name).ids_by_token() == source.tokenizer.ids_by_token()
        )
        compatible = same_tokens and config.backbone.family == source.config.backbone.family
    else:
        compatible = describe_vocabulary(config) == describe_vocabulary(source.config)
    if not compatible:
        raise UserError(
            f"--init-from {start.name} was trained with {describe_vocabulary(source.config)}, and this "
            f"config has {describe_vocabulary(config)}. Give it the same backbone or WordVocabulary "
            "settings as that model."
        )
    return source.tokenizer


def describe_vocabulary(config: Config) -> str:
    if config.words:
        return f"a vocabulary of {config.words.size:,} words" + (
            ", digits masked" if config.words.mask_digits else ""
        )
    return f"the backbone {config.backbone.name}"  # type: ignore[union-attr]


def warm_start_weights(
    start: LazySourceModel, config: Config, shapes: Weights, tokenizer: Tokenizer
) -> Iterator[tuple[str, np.ndarray]]:
    """Returns the source model's weights whose names and shapes match `shapes`, and logs what was matched.
    The new model's other weights are initialised as in any new run."""
    source = start.read()
    loaded = {
        name: x for name, x in source.weights.items() if name in shapes and shapes[name].shape == x.shape
    }
    if not loaded:
        raise UserError(f"--init-from {start.name} has no weight of a name and shape that this model has.")
    new = {name: shape for name, shape in shapes.items() if name not in loaded}
    optimizer_note = "with its optimiser's state and its step" if source.moments else "with a new optimiser"
    log.info("Starting from step %d of %s, %s.", source.step, start.name, optimizer_note)
    log.info("  Loaded: %s", _summarise_weights(loaded, shapes, 1))
    log.info("  New: %s", _summarise_weights(new, shapes))
    log.info("  Dropped: %s", _summarise_weights(source.weights.keys() - loaded.keys(), source.weights))
    return itertools.chain(loaded.items(), pretrained_weights(config, new, tokenizer))


def read_tensor2tensor_model(folder: str) -> SourceModel:
    """Reads the weights, Adam's moments and the step from a Tensor2Tensor training folder."""
    config = resolve(
        load_config(["models/base"], ["Transformer.copy = False", f"Backbone.name = {folder!r}"])
    )
    assert config.backbone
    tokenizer, stored = read_tokenizer(folder), read_checkpoint(folder, with_moments=True)
    if not stored.moments:
        raise UserError(
            f"The checkpoint in {folder} has no state of Adam, so its run cannot go on. Leave --init-from "
            "out: Backbone.name alone loads its weights."
        )
    shapes = AbstractModel(config.model, vocabulary_of(config, tokenizer), Execution()).shapes
    weights, first_moments, second_moments = (
        dict(read_weights(config.backbone, shapes, tensors)) for tensors in (stored.weights, *stored.moments)
    )
    return SourceModel(config, tokenizer, weights, stored.step, (first_moments, second_moments))


def first_step(start: LazySourceModel | None, config: Config) -> int:
    """Returns the step that a new run starts after: the source model's step if it has Adam's moments, and
    otherwise 0. It raises if `config` cannot continue from that step."""
    if not start or not (source := start.read()).moments:
        return 0
    advice = "To start a new schedule from its weights, drop --init-from and set Backbone.name to the folder."
    if config.optimizer.factory or config.optimizer.name != "adamw" or config.lora.rank:
        raise UserError(
            f"--init-from {start.name} continues Adam, so it allows no other optimiser and no LoRA. {advice}"
        )
    if (config.training.steps or 0) <= source.step:
        raise UserError(
            f"--init-from {start.name} has done {source.step:,} steps. Raise --steps above that. {advice}"
        )
    return source.step


def with_moments(optimizer: Any, source: SourceModel) -> Any:
    """Returns a fresh Adam state with the source model's step count and moments filled in. The moments of
    weights that the source lacks stay zero."""

    def load_into(initial: jax.Array, stored: Any) -> jax.Array:
        fits = stored is not None and np.shape(stored) == initial.shape
        return (
            jax.make_array_from_callback(initial.shape, initial.sharding, stored.__getitem__)
            if fits
            else initial
        )

    assert source.moments
    adam, *others = optimizer
    mu, nu = (
        {name: load_into(x, stored.get(name)) for name, x in initial.items()}
        for initial, stored in zip((adam.mu, adam.nu), source.moments, strict=True)
    )
    return adam._replace(
        count=load_into(adam.count, np.array(source.step, adam.count.dtype)), mu=mu, nu=nu
    ), *others


def _summarise_weights(names: Iterable[str], shapes: Weights, depth: int = 6) -> str:
    """Describes these weights for the log: their total size, and the sub-layers that they belong to, with
    block numbers replaced by "*" and names cut to `depth` parts."""
    sizes: Counter[str] = Counter()
    for name in sorted(names):
        part = re.sub(r"(/(query|key|value|output))?/(kernel|bias|scale)$", "", re.sub(r"/\d+/", "/*/", name))
        sizes["/".join(part.split("/")[:depth])] += shapes[name].size
    return f"{sizes.total():,} weights in {', '.join(sizes)}" if sizes else "nothing"
