"""The update, compiled for a mesh of devices."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from kh_jax.config.sections import Config
from kh_jax.data.batches import validation_rows
from kh_jax.devices import compiling
from kh_jax.devices.mesh import BatchLayout, make_mesh, send, state_specs
from kh_jax.errors import UserError
from kh_jax.layers.platforms import execution_for
from kh_jax.models.interface import Batch, Loss, Shapes, Vocabulary
from kh_jax.models.parameters import Blueprint, Weights
from kh_jax.training.step import Controls, Report, State, Update


class _Program(NamedTuple):
    """The step or the validation pass, for [microbatch, row, ...] batches of one shape."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    trains: bool

    @classmethod
    def of(cls, batch: Any, trains: bool = True) -> "_Program":
        return cls(tuple((name, array.shape) for name, array in sorted(batch.items())), trains)


class Engine:
    """Owns the mesh, the placement of the state and the batch, and the jitted, donated step."""

    axis: str | None = None

    def __init__(self, config: Config, vocabulary: Vocabulary, devices: Sequence[Any]) -> None:
        self.config, training = config, config.training
        self.mesh = make_mesh(config.mesh, devices)
        fused = config.mesh.fused_attention and config.backbone is not None
        execution = execution_for(self.mesh, training.dtype, config.mesh.rematerialize, fused)
        if self.axis:  # Under pmap, the model sees one device.
            execution = dataclasses.replace(execution, mesh=None)
        self.blueprint = Blueprint(config.model, vocabulary, execution)
        self.update = Update(self.blueprint, config, self.axis)
        setting = "row_multiple" if training.batch_tokens else "batch_size"
        rows = getattr(training, setting)
        self.layout = BatchLayout(self.mesh, training.microbatches, rows, setting)
        self.validation_layout = BatchLayout(self.mesh, 1, validation_rows(config))

        shapes = State(
            self.blueprint.shapes, jax.eval_shape(self.update.initial_optimizer, self.blueprint.shapes)
        )
        specs = state_specs(shapes, self.blueprint.shapes, self.blueprint.axes, self.mesh.shape)
        self.shardings: State = jax.tree.map(functools.partial(NamedSharding, self.mesh), specs)
        self.abstract_state: State = jax.tree.map(
            lambda leaf, place: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=place),
            shapes,
            self.shardings,
        )
        self._replicated = NamedSharding(self.mesh, PartitionSpec())
        self._per_device = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
        self._step = jax.jit(
            self._update_and_vote,
            in_shardings=(self.shardings, self.layout.sharding, self._replicated, self._per_device),
            out_shardings=(self.shardings, self._replicated, self._replicated),
            donate_argnums=0,
        )
        self._validate = jax.jit(
            self._validation_loss,
            in_shardings=(self.shardings.weights, self.validation_layout.sharding),
            out_shardings=self._replicated,
        )
        self._compiled: dict[_Program, Any] = {}
        self.compile_seconds = 0.0

    def _update_and_vote(self, state: State, batch: Batch, controls: Controls, votes: jax.Array) -> Any:
        # A host's wish to stop rides on the step, so that all hosts learn of it at the same step.
        return *self._updated(state, batch, controls), votes.max()

    def _updated(self, state: State, batch: Batch, controls: Controls) -> tuple[State, Report]:
        return self.update(state, batch, controls)

    def _validation_loss(self, weights: Weights, batch: Batch) -> Loss:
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

    def compile_ahead(self, steps: Iterable[Shapes], validations: Iterable[Shapes] = ()) -> None:
        """Compiles for whole batches of all these shapes at once."""
        self._programs(
            *(_Program.of(self.layout.abstract(shapes)) for shapes in steps),
            *(_Program.of(self.validation_layout.abstract(shapes), trains=False) for shapes in validations),
        )

    def compile(self, batch: Any) -> Any:
        """The step for batches of this shape. `batch` may hold arrays, or only their shapes."""
        return self._programs(_Program.of(batch))[0]

    def _programs(self, *wanted: _Program) -> list[Any]:
        if new := [program for program in dict.fromkeys(wanted) if program not in self._compiled]:
            started = time.monotonic()
            options = compiling.options(list(self.mesh.devices.flat), self.config.mesh.deterministic)
            self._compiled.update(
                zip(new, compiling.side_by_side(map(self._lower, new), options), strict=True)
            )
            self.compile_seconds += time.monotonic() - started
        return [self._compiled[program] for program in wanted]

    def _lower(self, program: _Program) -> jax.stages.Lowered:
        batch = {name: jax.ShapeDtypeStruct(shape, np.int32) for name, shape in program.shapes}
        if not program.trains:
            return self._validate.lower(self.abstract_state.weights, batch)
        votes = jax.ShapeDtypeStruct((self.mesh.size,), np.int32)
        return self._step.lower(self.abstract_state, batch, Controls.at(0, 0, 0.0), votes)

    @functools.cache  # noqa: B019
    def _votes(self, vote: int) -> jax.Array:
        return send(
            self._per_device, np.full(len(self.mesh.local_devices), vote, np.int32), (self.mesh.size,)
        )

    def step(
        self, state: State, batch: Batch, controls: Controls, vote: int = 0
    ) -> tuple[State, Report, Any]:
        """Consumes `state`. Also returns the highest of the hosts' votes."""
        controls = Controls(*(send(self._replicated, np.asarray(each), ()) for each in controls))
        return self.compile(batch)(state, batch, controls, self._votes(vote))

    def validate(self, state: State, batch: Batch) -> Loss:
        return self._programs(_Program.of(batch, trains=False))[0](state.weights, batch)


class PmapEngine(Engine):
    """Data parallelism on one host, written with `jax.pmap`: each device computes on its own rows, and the
    gradients are summed by hand."""

    axis = "data"

    def __init__(self, config: Config, vocabulary: Vocabulary, devices: Sequence[Any]) -> None:
        if jax.process_count() > 1:
            raise UserError("Mesh.pmap runs on one host. Leave it out to train on several.")
        super().__init__(config, vocabulary, devices)

    def _pmap(self, function: Callable[..., Any], shared: Any, batch: Batch, *others: Any) -> Any:
        """Called inside the jitted step, so the state and the batch never leave the devices."""
        by_device = {name: x.reshape(len(x), self.mesh.size, -1, *x.shape[2:]) for name, x in batch.items()}
        in_axes, devices = (None, 1, *[None] * len(others)), list(self.mesh.devices.flat)
        return jax.pmap(function, self.axis, in_axes=in_axes, out_axes=None, devices=devices)(
            shared, by_device, *others
        )

    def _updated(self, state: State, batch: Batch, controls: Controls) -> tuple[State, Report]:
        return self._pmap(self.update, state, batch, controls)

    def _validation_loss(self, weights: Weights, batch: Batch) -> Loss:
        return self._pmap(self.update.validate, weights, batch)


def make_engine(config: Config, vocabulary: Vocabulary, devices: Sequence[Any] | None = None) -> Engine:
    return (PmapEngine if config.mesh.pmap else Engine)(config, vocabulary, devices or jax.devices())
