"""A new run that starts from another run's weights, or an export's."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from kh_jax import storage
from kh_jax.backbones.tokenizers import read_tokenizer
from kh_jax.config.sections import Config
from kh_jax.errors import UserError
from kh_jax.models.parameters import Weights
from kh_jax.text.tokenizer import Tokenizer
from kh_jax.training.given_weights import given_weights

log = logging.getLogger(__name__)


class Donor(NamedTuple):
    config: Config
    tokenizer: Tokenizer
    weights: Weights
    step: int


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
    log.info("Starting from step %d of %s, with a new optimiser.", donor.step, start.name)
    log.info("  Loaded: %s", _listed(loaded, shapes, 1))
    log.info("  New: %s", _listed(new, shapes))
    log.info("  Dropped: %s", _listed(donor.weights.keys() - loaded.keys(), donor.weights))
    return itertools.chain(loaded.items(), given_weights(config, new, tokenizer))


def _listed(names: Iterable[str], shapes: Weights, depth: int = 6) -> str:
    """Sub-layers by name, with all blocks as one."""
    sizes: Counter[str] = Counter()
    for name in sorted(names):
        part = re.sub(r"(/(query|key|value|output))?/(kernel|bias|scale)$", "", re.sub(r"/\d+/", "/*/", name))
        sizes["/".join(part.split("/")[:depth])] += shapes[name].size
    return f"{sizes.total():,} weights in {', '.join(sizes)}" if sizes else "nothing"
