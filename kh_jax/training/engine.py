"""The update, compiled for a mesh of devices."""

import functools
import time
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from kh_jax.config.sections import Config
from kh_jax.devices import compute_dtype
from kh_jax.errors import UserError
from kh_jax.layers.linear import tracing_for
from kh_jax.layers.placement import placing
from kh_jax.models.interface import Batch, Execution, Loss, Vocabulary
from kh_jax.models.parameters import Blueprint, Weights
from kh_jax.training import sharding
from kh_jax.training.accelerators import attention_kernel, compiler_options
from kh_jax.training.batches import validation_rows
from kh_jax.training.step import Controls, Report, State, Update


class Engine:
    """Owns the mesh, the placement of the state and the batch, and the jitted, donated step."""

    axis: str | None = None

    def __init__(self, config: Config, vocabulary: Vocabulary, devices: Sequence[Any]) -> None:
        self.config, training = config, config.training
        self.mesh = sharding.make_mesh(config.mesh, devices)
        dtype = compute_dtype(training.dtype, devices)
        execution = Execution(
            dtype=dtype,
            rematerialize=config.mesh.rematerialize,
            scan_layers=config.mesh.scan_layers,
            single_device=len(devices) == 1,
            attention=attention_kernel(config.mesh, dtype, devices),
        )
        self.blueprint = Blueprint(config.model, vocabulary, execution)
        self.update = Update(self.blueprint, config, self.axis)
        setting = "row_multiple" if training.batch_tokens else "batch_size"
        rows = getattr(training, setting)
        self.layout = sharding.BatchLayout(self.mesh, training.microbatches, rows, setting)
        self.validation_layout = sharding.BatchLayout(self.mesh, 1, validation_rows(config))

        shapes = State(
            self.blueprint.shapes, jax.eval_shape(self.update.initial_optimizer, self.blueprint.shapes)
        )
        self.shardings: State = sharding.state_shardings(shapes, self.mesh)
        self.abstract_state: State = jax.tree.map(
            lambda leaf, place: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=place),
            shapes,
            self.shardings,
        )
        self._replicated = NamedSharding(self.mesh, PartitionSpec())
        self._per_device = NamedSharding(self.mesh, PartitionSpec(sharding.AXES))
        self._placement = sharding.MeshPlacement(self.mesh) if len(devices) > 1 else None
        self._step = jax.jit(
            self._update_and_vote,
            in_shardings=(self.shardings, self.layout.sharding, self._replicated, self._per_device),
            out_shardings=(self.shardings, self._replicated, self._replicated),
            donate_argnums=0,
        )
        self._validate = jax.jit(self._validation_loss, out_shardings=self._replicated)
        self._compiled: dict[Any, Any] = {}
        self.compile_seconds = 0.0

    def _update_and_vote(self, state: State, batch: Batch, controls: Controls, votes: jax.Array) -> Any:
        # A host's wish to stop rides on the step, so that all hosts learn of it at the same step.
        with placing(self._placement):
            return *self.update(state, batch, controls), votes.max()

    def _validation_loss(self, weights: Weights, batch: Batch) -> Loss:
        with placing(self._placement):
            return self.update.validate(weights, batch)

    def initial_state(self, given: Iterable[tuple[str, np.ndarray]] = ()) -> State:
        """Weights that are not `given` are drawn at random. No device ever holds more than its shard."""
        places = self.shardings.weights
        weights = {
            name: jax.make_array_from_callback(weight.shape, places[name], weight.__getitem__)
            for name, weight in given
        }
        missing = {name: place for name, place in places.items() if name not in weights}

        def draw(key: jax.Array) -> Weights:
            return {name: x for name, x in self.blueprint.initial_weights(key).items() if name in missing}

        weights |= jax.jit(draw, out_shardings=missing)(jax.random.key(self.config.training.seed))
        optimizer = jax.jit(self.update.initial_optimizer, out_shardings=self.shardings.optimizer)(weights)
        return State(weights, optimizer)

    def compile(self, batch: Any) -> Any:
        """The step for batches of this shape. `batch` may hold arrays, or only their shapes."""
        key = tuple((name, array.shape) for name, array in sorted(batch.items()))
        if key not in self._compiled:
            started = time.monotonic()
            shapes = {name: jax.ShapeDtypeStruct(shape, np.int32) for name, shape in key}
            votes = jax.ShapeDtypeStruct((self.mesh.size,), np.int32)
            with tracing_for(self.mesh.devices.flat[0].platform):
                lowered = self._step.lower(self.abstract_state, shapes, Controls.at(0, 0, 0.0), votes)
            self._compiled[key] = lowered.compile(compiler_options(list(self.mesh.devices.flat)))
            self.compile_seconds += time.monotonic() - started
        return self._compiled[key]

    @functools.cache  # noqa: B019
    def _votes(self, vote: int) -> jax.Array:
        one = np.array([vote], np.int32)
        return jax.make_array_from_callback((self.mesh.size,), self._per_device, lambda _: one)

    def step(
        self, state: State, batch: Batch, controls: Controls, vote: int = 0
    ) -> tuple[State, Report, Any]:
        """Consumes `state`. Also returns the highest of the hosts' votes."""
        return self.compile(batch)(state, batch, controls, self._votes(vote))

    def validate(self, state: State, batch: Batch) -> Loss:
        return self._validate(state.weights, batch)


class PmapEngine(Engine):
    """Data parallelism on one host, written with `jax.pmap`: each device computes on its own rows, and the
    gradients are summed by hand."""

    axis = "devices"

    def __init__(self, config: Config, vocabulary: Vocabulary, devices: Sequence[Any]) -> None:
        if jax.process_count() > 1:
            raise UserError("Mesh.pmap runs on one host. Leave it out to train on several.")
        super().__init__(config, vocabulary, devices)
        pmap = functools.partial(
            jax.pmap, axis_name=self.axis, out_axes=None, devices=list(self.mesh.devices.flat)
        )
        self._pmap_step = pmap(self.update, in_axes=(None, 0, None), donate_argnums=0)
        self._pmap_validate = pmap(self.update.validate, in_axes=(None, 0))

    def _by_device(self, batch: Batch) -> dict[str, np.ndarray]:
        return {name: np.stack(np.split(np.asarray(x), self.mesh.size, axis=1)) for name, x in batch.items()}

    def compile(self, batch: Any) -> None:
        """pmap compiles on its first call."""

    def step(
        self, state: State, batch: Batch, controls: Controls, vote: int = 0
    ) -> tuple[State, Report, Any]:
        state, report = self._pmap_step(state, self._by_device(batch), controls)
        return state, report, vote

    def validate(self, state: State, batch: Batch) -> Loss:
        return self._pmap_validate(state.weights, self._by_device(batch))


def make_engine(config: Config, vocabulary: Vocabulary, devices: Sequence[Any] | None = None) -> Engine:
    return (PmapEngine if config.mesh.pmap else Engine)(config, vocabulary, devices or jax.devices())
