"""The far end of `kh_jax.devices.task_process`."""

import pickle
import pkgutil
import sys
from pathlib import Path

import tensorflow as tf

from kh_jax.errors import UNAVAILABLE, UserError, of_status, status_of

if __name__ == "__main__":
    for kind in ("GPU", "TPU"):
        tf.config.set_visible_devices([], kind)
    function, answer = sys.argv[1:]
    try:
        result = pkgutil.resolve_name(f"kh_jax.tasks.{function}")(*pickle.load(sys.stdin.buffer))
    except Exception as error:
        if not isinstance(error, UserError) and status_of(error) != UNAVAILABLE:
            raise
        result = of_status(status_of(error), str(error))
    Path(answer).write_bytes(pickle.dumps(result))
