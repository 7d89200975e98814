"""Calls a function of `kh_jax.tasks` in a subprocess, so that the caller never loads TensorFlow or seqio."""

import os
import pickle
import subprocess
import sys
import tempfile
from typing import Any

from kh_jax.errors import TransientError, UserError

_QUIET_CPU_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
}


def call(function: str, task: str, corpus: str | None, *arguments: Any) -> Any:
    """Calls `function` with `arguments` in a subprocess, and returns its result.

    Args:
        function: "module.function", within `kh_jax.tasks`.
        task: the name of the seqio Task that the function reads, for the error message.
        corpus: the location of the corpus that the function reads, if any.
    """
    # kh_jax.tasks disables the lookup of Compute Engine credentials, but a corpus on gs:// needs them.
    defaults = {"NO_GCE_CHECK": "false"} if (corpus or "").startswith("gs://") else {}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.NamedTemporaryFile() as result_file,
    ):
        process = subprocess.run(
            [sys.executable, "-m", "kh_jax.tasks", function, result_file.name],
            input=pickle.dumps(arguments),
            stdout=output,
            stderr=output,
            env={**defaults, **os.environ, **_QUIET_CPU_ENVIRONMENT},
        )
        if process.returncode:
            output.seek(0)
            raise UserError(f"The Task {task!r} failed:\n{''.join(output.readlines()[-25:]).rstrip()}")
        result = pickle.load(result_file)
    if isinstance(result, UserError | TransientError):
        raise result
    return result
