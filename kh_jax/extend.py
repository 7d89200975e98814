"""The building blocks for custom models and objectives. These names are stable across releases.

docs/extending.md shows how to use them, and docs/reference/python.md describes each one.
"""

from kh_jax.data.batch import Batch
from kh_jax.layers.blocks import BlockConfig
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.execution import Execution
from kh_jax.layers.output import Loss, Scores
from kh_jax.models.interface import Generator, ModelConfig, Shared, Step, Vocabulary
from kh_jax.models.simple import SimpleGenerator
from kh_jax.models.transformer.fusion import Memory, Stage
from kh_jax.models.transformer.generator import Transformer
from kh_jax.training.objectives import cross_entropy, distillation, preference, requires

__all__ = [
    "Batch",
    "BlockConfig",
    "Dropout",
    "Execution",
    "Generator",
    "Loss",
    "Memory",
    "ModelConfig",
    "Scores",
    "Shared",
    "SimpleGenerator",
    "Stage",
    "Step",
    "Transformer",
    "Vocabulary",
    "cross_entropy",
    "distillation",
    "preference",
    "requires",
]
