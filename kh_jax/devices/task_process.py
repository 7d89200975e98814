"""Calls into `kh_jax.tasks` from a process of its own, so that no other loads TensorFlow or seqio."""

import os
import pickle
import subprocess
import sys
import tempfile
from typing import Any

from kh_jax.errors import TransientError, UserError

_QUIET = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
}


def call(function: str, task: str, corpus: str | None, *arguments: Any) -> Any:
    """`function` is named as "module.function". `task` and `corpus` are what it will read."""
    # kh_jax.tasks turns the search for a cloud machine's credentials off. A corpus on gs:// needs them.
    defaults = {"NO_GCE_CHECK": "false"} if (corpus or "").startswith("gs://") else {}
    with tempfile.TemporaryFile("w+", errors="replace") as output, tempfile.NamedTemporaryFile() as answer:
        done = subprocess.run(
            [sys.executable, "-m", "kh_jax.tasks", function, answer.name],
            input=pickle.dumps(arguments),
            stdout=output,
            stderr=output,
            env={**defaults, **os.environ, **_QUIET},
        )
        if done.returncode:
            output.seek(0)
            raise UserError(f"The Task {task!r} failed:\n{''.join(output.readlines()[-25:]).rstrip()}")
        result = pickle.load(answer)
    if isinstance(result, UserError | TransientError):
        raise result
    return result
