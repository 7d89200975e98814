"""Reads TensorFlow's checkpoints, which is how Tensor2Tensor stores its models."""

import re

import numpy as np
import tensorflow as tf

from kh_jax.errors import UserError


def read(prefix: str, pattern: str) -> dict[str, np.ndarray]:
    """Returns the tensors whose names match `pattern`, from the checkpoint whose files start with
    `prefix`."""
    try:
        reader = tf.train.load_checkpoint(prefix)
        names = [name for name in reader.get_variable_to_shape_map() if re.fullmatch(pattern, name)]
        return {name: np.asarray(reader.get_tensor(name)) for name in names}
    except (tf.errors.OpError, IndexError, RuntimeError, ValueError) as error:
        raise UserError(
            f"The checkpoint {prefix} cannot be read: {error}. Copy all its files again."
        ) from None
