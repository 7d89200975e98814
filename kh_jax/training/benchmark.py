"""Measures the throughput of the trainer's own train step, on random weights."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from kh_jax.config.resolve import placeholder_vocabulary, resolve, vocabulary_of
from kh_jax.config.sections import Config
from kh_jax.data.batches import PREFETCH_BATCHES, Batches, max_length_batch_size
from kh_jax.data.collate import HostBatch
from kh_jax.devices import process
from kh_jax.devices.threads import prefetch
from kh_jax.models.interface import Shapes
from kh_jax.training.engine import Engine, make_engine
from kh_jax.training.step import StepScalars
from kh_jax.training.throughput import ThroughputMeter
from kh_jax.training.tracing import batch_shapes

_WARM_UP_STEPS, _MIN_TIMED_STEPS = 2, 2


def benchmark(
    config: Config, seconds: float = 10.0, data: str | None = None, teacher: Config | None = None
) -> dict[str, Any]:
    """Runs train steps for about `seconds`, and returns the set-up and its throughput.

    Batches come from the corpus `data`. Without one they hold random tokens and no padding, at the lengths
    that `Features` sets.

    In the result, "source" and "target" are lengths in tokens. With a corpus, "shapes" counts the batch
    shapes that were compiled, and "input_examples_per_second" is the speed of the input pipeline alone.
    """
    process.start()
    config = resolve(config)
    engine, read_batch, shapes = (
        _corpus_batches(config, data, teacher) if data else _random_batches(config, teacher)
    )
    engine.compile_ahead(shapes)
    started = time.perf_counter()
    num_examples = sum(len(read_batch(step)["inputs"]) for step in range(200))
    input_rate = num_examples / (time.perf_counter() - started)
    return {
        "device": jax.devices()[0].device_kind,
        "devices": engine.mesh.size,
        "dtype": engine.abstract_model.execution.dtype,
        "attention": engine.abstract_model.execution.attention,
        "batch": max_length_batch_size(config),
        "source": config.features.source_length,
        "target": batch_shapes(engine.train_step)["targets"][1],
        **_time_steps(engine, read_batch, seconds, shapes[0]),
        **({"shapes": len(shapes), "input_examples_per_second": input_rate} if data else {}),
    }


def _random_batches(
    config: Config, teacher: Config | None
) -> tuple[Engine, Callable[[int], HostBatch], list[Shapes]]:
    vocabulary = placeholder_vocabulary(config)
    engine = make_engine(config, vocabulary, teacher=teacher)
    shapes, random = batch_shapes(engine.train_step), np.random.default_rng(0)
    # A "span" target is a keyphrase's first and last position in the source, and not token ids.
    high = {"targets": config.features.source_length} if config.features.target == "span" else {}
    rows = {
        name: random.integers(3, high.get(name, vocabulary.size), shape, np.int32)
        for name, shape in shapes.items()
    }
    rows |= {name: np.ones(shape, np.float32) for name, shape in shapes.items() if len(shape) == 1}
    local_batch = {name: ids[engine.layout.local_rows(len(ids))] for name, ids in rows.items()}
    return engine, lambda _: local_batch, [shapes]


def _corpus_batches(
    config: Config, data: str, teacher: Config | None
) -> tuple[Engine, Callable[[int], HostBatch], list[Shapes]]:
    from kh_jax.corpus.store import Corpus
    from kh_jax.data.dataset import Dataset
    from kh_jax.data.loading import cache_request, check_columns, check_corpus, new_tokenizer
    from kh_jax.data.token_cache import open_cache

    corpus = Corpus.open(data)
    check_corpus(config, corpus)
    tokenizer = new_tokenizer(config, corpus)
    engine = make_engine(config, vocabulary_of(config, tokenizer), teacher=teacher)
    extra_features = engine.train_step.objective.requirements.features
    check_columns(extra_features, corpus)
    request = cache_request(config, tokenizer, Dataset(data), extra_features)
    batches = Batches(open_cache(request)["train"], config, tokenizer)
    return (
        engine,
        lambda step: batches.batch(step, engine.layout.local_rows),
        batches.array_shapes(range(1000)),
    )


def _time_steps(
    engine: Engine, read_batch: Callable[[int], HostBatch], seconds: float, shapes: Shapes
) -> dict[str, Any]:
    """Returns the throughput of the steps after the warm-up. As in training, each step is dispatched before
    the previous step's metrics are read, and the hosts vote on when to stop."""
    state, meter, layout = engine.initial_state(), ThroughputMeter(engine, shapes), engine.layout
    batches = prefetch(lambda step: layout.to_devices(read_batch(step)), range(10**9), PREFETCH_BATCHES)
    pending, last_step_end, timed_seconds = None, 0.0, 0.0
    with contextlib.closing(batches):
        for step in range(10**9):
            wait_start = time.perf_counter()
            batch = next(batches)
            wait = time.perf_counter() - wait_start
            should_stop = step >= _WARM_UP_STEPS + _MIN_TIMED_STEPS - 1 and timed_seconds >= seconds
            # The seed (0) and the learning rate (1e-5) are arbitrary.
            state, metrics, vote = engine.step(state, batch, StepScalars.at(0, step, 1e-5), int(should_stop))
            previous, pending = pending, (layout.flat_shapes(batch), wait, metrics, vote)
            if previous is None:
                continue
            previous_shapes, previous_wait, metrics, vote = previous
            metrics, vote = jax.device_get((metrics, vote))
            now = time.perf_counter()
            if step > _WARM_UP_STEPS:
                meter.add(previous_shapes, metrics, now - last_step_end, previous_wait)
                timed_seconds += now - last_step_end
            last_step_end = now
            if vote:
                break
    jax.block_until_ready(state)
    return meter.summary()
