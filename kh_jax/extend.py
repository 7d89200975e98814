"""What code of your own builds on. These names keep working from release to release."""

from kh_jax.layers.blocks import BlockConfig
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.execution import Execution
from kh_jax.layers.output import Loss
from kh_jax.models.interface import Generator, ModelConfig, Shared, Step, Vocabulary
from kh_jax.models.simple import SimpleGenerator
from kh_jax.models.transformer.fusion import Memory, Stage

__all__ = [
    "BlockConfig",
    "Dropout",
    "Execution",
    "Generator",
    "Loss",
    "Memory",
    "ModelConfig",
    "Shared",
    "SimpleGenerator",
    "Stage",
    "Step",
    "Vocabulary",
]
