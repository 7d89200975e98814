"""A new run that starts from the weights of another run, an export or a Tensor2Tensor training folder."""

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
from kh_jax.training.given_weights import given_weights

log = logging.getLogger(__name__)


class Donor(NamedTuple):
    """A donor that has `moments`, which are Adam's two by weight, hands over its `step` too. The new run then
    goes on with its schedule."""

    config: Config
    tokenizer: Tokenizer
    weights: Weights
    step: int
    moments: tuple[Weights, Weights] | None = None


class WarmStart(NamedTuple):
    """A trained model that a run starts from, or has as its teacher. `read` is called only if the run has no
    checkpoint yet, so a resume does not need the donor."""

    location: str
    read: Callable[[], Donor]

    @property
    def name(self) -> str:
        return storage.path(self.location).name


def donor_tokenizer(start: WarmStart, config: Config) -> Tokenizer:
    """Rows of a word table mean nothing in another vocabulary, so the donor's goes on."""
    donor = start.read()
    if config.backbone and donor.config.backbone:
        same = config.backbone.name == donor.config.backbone.name or (
            read_tokenizer(config.backbone.name).ids_by_token() == donor.tokenizer.ids_by_token()
        )
        fits = same and config.backbone.family == donor.config.backbone.family
    else:
        fits = describe_vocabulary(config) == describe_vocabulary(donor.config)
    if not fits:
        raise UserError(
            f"--init-from {start.name} was trained with {describe_vocabulary(donor.config)}, and this "
            f"config has {describe_vocabulary(config)}. Name the same size for both."
        )
    return donor.tokenizer


def describe_vocabulary(config: Config) -> str:
    if config.words:
        return f"a vocabulary of {config.words.size:,} words{', digits masked' * config.words.mask_digits}"
    return f"the backbone {config.backbone.name}"  # type: ignore[union-attr]


def warm_weights(
    start: WarmStart, config: Config, shapes: Weights, tokenizer: Tokenizer
) -> Iterator[tuple[str, np.ndarray]]:
    """The donor's weights that have the same name and shape. The others start as in any new run."""
    donor = start.read()
    loaded = {
        name: x for name, x in donor.weights.items() if name in shapes and shapes[name].shape == x.shape
    }
    if not loaded:
        raise UserError(f"--init-from {start.name} has no weight of a name and shape that this model has.")
    new = {name: shape for name, shape in shapes.items() if name not in loaded}
    how = "with its optimiser's state and its step" if donor.moments else "with a new optimiser"
    log.info("Starting from step %d of %s, %s.", donor.step, start.name, how)
    log.info("  Loaded: %s", _listed(loaded, shapes, 1))
    log.info("  New: %s", _listed(new, shapes))
    log.info("  Dropped: %s", _listed(donor.weights.keys() - loaded.keys(), donor.weights))
    return itertools.chain(loaded.items(), given_weights(config, new, tokenizer))


def tensor2tensor_donor(folder: str) -> Donor:
    config = resolve(
        load_config(["models/base"], ["Transformer.copy = False", f"Backbone.name = {folder!r}"])
    )
    assert config.backbone
    tokenizer, stored = read_tokenizer(folder), read_checkpoint(folder, with_moments=True)
    if not stored.moments:
        raise UserError(
            f"The checkpoint in {folder} has no state of Adam, so its run cannot go on. Leave --init-from "
            "out: "
            "Backbone.name alone loads its weights."
        )
    shapes = AbstractModel(config.model, vocabulary_of(config, tokenizer), Execution()).shapes
    weights, first, second = (
        dict(read_weights(config.backbone, shapes, tensors)) for tensors in (stored.weights, *stored.moments)
    )
    return Donor(config, tokenizer, weights, stored.step, (first, second))


def first_step(start: WarmStart | None, config: Config) -> int:
    """The steps that count as done when a run starts. It raises if the run could not go on from there."""
    if not start or not (donor := start.read()).moments:
        return 0
    advice = "To start a new schedule from its weights, leave --init-from out, and keep it as Backbone.name."
    if config.optimizer.factory or config.optimizer.name != "adamw" or config.lora.rank:
        raise UserError(f"--init-from {start.name} goes on with Adam on its own weights. {advice}")
    if (config.training.steps or 0) <= donor.step:
        raise UserError(
            f"--init-from {start.name} has done {donor.step:,} steps. Raise --steps above that. {advice}"
        )
    return donor.step


def with_moments(optimizer: Any, donor: Donor) -> Any:
    """A new state of Adam, with the donor's step and its moments. A new weight's moments stay zero."""

    def like(new: jax.Array, given: Any) -> jax.Array:
        fits = given is not None and np.shape(given) == new.shape
        return jax.make_array_from_callback(new.shape, new.sharding, given.__getitem__) if fits else new

    assert donor.moments
    adam, *others = optimizer
    mu, nu = (
        {name: like(x, given.get(name)) for name, x in new.items()}
        for new, given in zip((adam.mu, adam.nu), donor.moments, strict=True)
    )
    return adam._replace(
        count=like(adam.count, np.array(donor.step, adam.count.dtype)), mu=mu, nu=nu
    ), *others


def _listed(names: Iterable[str], shapes: Weights, depth: int = 6) -> str:
    """Sub-layers by name, with all blocks as one."""
    sizes: Counter[str] = Counter()
    for name in sorted(names):
        part = re.sub(r"(/(query|key|value|output))?/(kernel|bias|scale)$", "", re.sub(r"/\d+/", "/*/", name))
        sizes["/".join(part.split("/")[:depth])] += shapes[name].size
    return f"{sizes.total():,} weights in {', '.join(sizes)}" if sizes else "nothing"
