"""Runs a function over independent jobs on Apache Beam, as `workers.map_on_cores` does on one machine.

The function must be importable by name, and the jobs and results must pickle.
"""

import importlib.util
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from kh_jax import storage
from kh_jax.errors import UserError


def require_beam() -> None:
    if importlib.util.find_spec("apache_beam") is None:
        raise UserError("Apache Beam is not installed. Install the extra: pip install 'kh_jax[beam]'.")


def map_on_beam(
    function: Callable[[Any], Any], jobs: Sequence[Any], options: Sequence[str], scratch: str
) -> list[Any]:
    """Runs one pipeline and returns the results in the jobs' order.

    Args:
        options: Beam's pipeline options, as on a command line.
        scratch: a path prefix that every worker can reach. Jobs and results are passed through files there,
            since a Beam pipeline's definition must stay small and it returns no values. The caller removes
            the files.
    """
    require_beam()
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions

    files = [f"{scratch}-{number}" for number in range(len(jobs))]
    for file, job in zip(files, jobs, strict=True):
        storage.write_bytes(f"{file}.job", pickle.dumps((function, job)))
    try:
        # Beam's default runner downloads a binary, whereas FnApiRunner is pure Python. A --runner in
        # `options` overrides this choice.
        pipeline = beam.Pipeline(options=PipelineOptions(["--runner=FnApiRunner", *options]))
    except ValueError as error:
        raise UserError(f"Beam refuses its options. Mend --beam. {error}") from None
    with pipeline:
        _ = pipeline | beam.Create(files, reshuffle=True) | beam.Map(_run_job)
    results = [pickle.loads(storage.path(f"{file}.result").read_bytes()) for file in files]
    for result in results:
        if isinstance(result, UserError):
            raise result
    return results


def _run_job(file: str) -> None:
    function, job = pickle.loads(storage.path(f"{file}.job").read_bytes())
    try:
        result = function(job)
    except UserError as error:  # If it were raised, Beam would retry in vain and obscure the message.
        result = error
    storage.write_bytes(f"{file}.result", pickle.dumps(result))
