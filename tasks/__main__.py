"""The subprocess that `kh_jax.devices.task_process` starts.

It calls one function of this package with the arguments pickled on stdin, and pickles the result, or a user
error or transient error, to a file.
"""

import pickle
import pkgutil
import sys
from pathlib import Path

import tensorflow as tf

from kh_jax.errors import UNAVAILABLE, UserError, error_from_status, exit_status_of

if __name__ == "__main__":
    for device_type in ("GPU", "TPU"):
        tf.config.set_visible_devices([], device_type)
    function, result_file = sys.argv[1:]
    try:
        result = pkgutil.resolve_name(f"kh_jax.tasks.{function}")(*pickle.load(sys.stdin.buffer))
    except Exception as error:
        if not isinstance(error, UserError) and exit_status_of(error) != UNAVAILABLE:
            raise
        result = error_from_status(exit_status_of(error), str(error))
    Path(result_file).write_bytes(pickle.dumps(result))
