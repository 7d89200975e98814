"""Shards and compiles the train step and the validation step for a mesh of devices.

step.py defines what they compute. This module has the role of T5X's partitioner: it gives the state and the
batch their shardings, initialises the state, and keeps one compiled program for each batch shape.
"""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from kh_jax.config.sections import Config
from kh_jax.data.batches import validation_batch_size
from kh_jax.devices import compiling
from kh_jax.devices.mesh import BatchLayout, make_global_array, make_mesh, state_specs
from kh_jax.errors import UserError
from kh_jax.layers.platforms import execution_for
from kh_jax.models.interface import Shapes, Vocabulary
from kh_jax.models.parameters import AbstractModel, Weights
from kh_jax.training import lora
from kh_jax.training.bound_objective import Sums
from kh_jax.training.objectives import REFERENCE, TEACHER
from kh_jax.training.step import Microbatches, State, StepMetrics, StepScalars, TrainStep
from kh_jax.training.weight_split import FrozenWeights

NamedWeights = Iterable[tuple[str, np.ndarray]]


class _Program(NamedTuple):
    """Identifies a compiled program: the train step or the validation step, for one shape of [microbatch,
    row, ...] batch."""

    features: tuple[tuple[str, jax.ShapeDtypeStruct], ...]
    is_training: bool

    @classmethod
    def of(cls, batch: Any, is_training: bool = True) -> "_Program":
        features = ((name, jax.ShapeDtypeStruct(x.shape, x.dtype)) for name, x in sorted(batch.items()))
        return cls(tuple(features), is_training)


class Engine:
    """Holds the mesh, the shardings of the state and the batch, and the jitted steps."""

    def __init__(
        self, config: Config, vocabulary: Vocabulary, devices: Sequence[Any], teacher: Config | None = None
    ) -> None:
        if config.mesh.pmap and jax.process_count() > 1:
            raise UserError("Mesh.pmap runs on one host. Leave it out to train on several.")
        self.config, training = config, config.training
        self.mesh = make_mesh(config.mesh, devices)
        fused = config.mesh.fused_attention and config.backbone is not None
        execution = execution_for(
            self.mesh,
            training.dtype,
            config.mesh.rematerialize,
            fused,
            deterministic=config.mesh.deterministic,
        )
        if config.mesh.pmap:  # Under pmap, the model sees one device.
            execution = dataclasses.replace(execution, mesh=None)
        self.abstract_model = AbstractModel(config.model, vocabulary, execution)
        self.train_step = TrainStep(
            self.abstract_model, config, teacher, "data" if config.mesh.pmap else None
        )
        self.weight_split = self.train_step.weight_split
        setting = "row_multiple" if training.batch_tokens else "batch_size"
        rows = getattr(training, setting)
        self.layout = BatchLayout(self.mesh, training.microbatches, rows, setting)
        self.validation_layout = BatchLayout(self.mesh, 1, validation_batch_size(config))

        shapes = self.train_step.abstract_state()
        abstract_models = self.weight_split.abstract_models
        self.shardings: State = self._shardings(shapes._replace(frozen={}), self.abstract_model)._replace(
            frozen={name: self._shardings(x, abstract_models[name]) for name, x in shapes.frozen.items()}
        )
        self.abstract_state: State = _with_shardings(shapes, self.shardings)
        # The frozen weights as they are stored on disk, in float32.
        self.abstract_stored_frozen = _with_shardings(self.weight_split.frozen_shapes, self.shardings.frozen)
        self._replicated = NamedSharding(self.mesh, PartitionSpec())
        self._per_device = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
        donated_shardings = self.shardings._replace(frozen={})
        self._step = jax.jit(
            self._update_and_vote,
            in_shardings=(
                donated_shardings,
                self.shardings.frozen,
                self.layout.sharding,
                self._replicated,
                self._per_device,
            ),
            out_shardings=(donated_shardings, self._replicated, self._replicated),
            donate_argnums=0,
        )
        self._validate = jax.jit(
            functools.partial(self._call, self.train_step.validate),
            in_shardings=(self.shardings._replace(optimizer=()), self.validation_layout.sharding),
            out_shardings=self._replicated,
        )
        self._compiled: dict[_Program, Any] = {}
        self.compile_seconds = 0.0

    def _shardings(self, tree: Any, abstract_model: AbstractModel) -> Any:
        specs = state_specs(tree, abstract_model.shapes, abstract_model.axes, self.mesh.shape)
        return jax.tree.map(functools.partial(NamedSharding, self.mesh), specs)

    def _update_and_vote(
        self,
        state: State,
        frozen: FrozenWeights,
        batch: Microbatches,
        scalars: StepScalars,
        votes: jax.Array,
    ) -> Any:
        # A vote is an integer with which a host asks to stop or to save a checkpoint (see loop.py). The step
        # returns the highest vote, so all hosts act on it together.
        return *self._call(self.train_step, state._replace(frozen=frozen), batch, scalars), votes.max()

    def _call(self, function: Callable[..., Any], state: State, batch: Microbatches, *others: Any) -> Any:
        """Calls a step function inside the jitted program.

        With `Mesh.pmap`, each device computes on its own rows, and the step sums the gradients with an
        explicit `psum`. The pmap is inside the jitted step, so the state and the batch never leave the
        devices.
        """
        if not self.config.mesh.pmap:
            return function(state, batch, *others)
        by_device = {name: x.reshape(len(x), self.mesh.size, -1, *x.shape[2:]) for name, x in batch.items()}
        in_axes, devices = (None, 1, *[None] * len(others)), list(self.mesh.devices.flat)
        return jax.pmap(function, self.train_step.axis, in_axes=in_axes, out_axes=None, devices=devices)(
            state, by_device, *others
        )

    def initial_state(
        self,
        loaded: NamedWeights = (),
        teacher: NamedWeights = (),
        store: Callable[[FrozenWeights], None] | None = None,
    ) -> State:
        """Returns the sharded state of a new run.

        Args:
            loaded: the model's weights that come from files. The others are initialised at random.
            teacher: the same for the teacher.
            store: called with the frozen weights while they are still in float32, to save them.
        """
        key, weight_split = jax.random.key(self.config.training.seed), self.weight_split
        model = self._initial_weights(self.abstract_model, loaded, key)
        weights = {name: x for name, x in model.items() if name in weight_split.shapes}
        if self.config.lora.rank:
            shardings = {name: x for name, x in self.shardings.weights.items() if name not in weights}
            weights |= jax.jit(
                functools.partial(lora.initial_adapters, weight_split.shapes), out_shardings=shardings
            )(key)
        frozen = {}
        for part, shapes in weight_split.frozen_shapes.items():
            source = (
                self._initial_weights(weight_split.abstract_models[part], teacher, key)
                if part == TEACHER
                else model
            )
            frozen[part] = {name: source[name] for name in shapes}
        if store:
            store(frozen)
        optimizer = jax.jit(self.train_step.initial_optimizer, out_shardings=self.shardings.optimizer)(
            weights
        )
        return State(weights, optimizer, self.place_frozen(frozen))

    def _initial_weights(
        self, abstract_model: AbstractModel, loaded: NamedWeights, key: jax.Array
    ) -> Weights:
        """Shards the loaded weights, and initialises the others. No device ever holds more than its shard."""
        shardings = self._shardings(abstract_model.shapes, abstract_model)
        weights = {
            name: jax.make_array_from_callback(weight.shape, shardings[name], weight.__getitem__)
            for name, weight in loaded
        }
        missing = {name: sharding for name, sharding in shardings.items() if name not in weights}

        def draw(key: jax.Array) -> Weights:
            return {name: x for name, x in abstract_model.initial_weights(key).items() if name in missing}

        return weights | (jax.jit(draw, out_shardings=missing)(key) if missing else {})

    def place_frozen(self, frozen: FrozenWeights) -> FrozenWeights:
        """Casts float32 frozen weights to the compute dtype and shards them, as the step expects."""

        def cast(frozen: FrozenWeights) -> FrozenWeights:
            rounded = self.weight_split.in_compute_dtype(frozen)
            # The reference model is a snapshot of the initial weights. It needs buffers of its own, because
            # the first step donates those of the trained weights.
            return {
                name: jax.tree.map(jnp.copy, x) if name == REFERENCE else x for name, x in rounded.items()
            }

        return jax.jit(cast, out_shardings=self.shardings.frozen)(frozen) if frozen else {}

    def compile_ahead(self, steps: Iterable[Shapes], validations: Iterable[Shapes] = ()) -> None:
        """Compiles the train and validation steps for all these global batch shapes, in parallel."""
        self._get_or_compile(
            *(_Program.of(self.layout.abstract(shapes)) for shapes in steps),
            *(
                _Program.of(self.validation_layout.abstract(shapes), is_training=False)
                for shapes in validations
            ),
        )

    def compile(self, batch: Any) -> Any:
        """Returns the compiled train step for `batch`, which may hold arrays or only their shapes."""
        return self._get_or_compile(_Program.of(batch))[0]

    def _get_or_compile(self, *wanted: _Program) -> list[Any]:
        if new := [program for program in dict.fromkeys(wanted) if program not in self._compiled]:
            started = time.monotonic()
            xla_flags = compiling.xla_options(list(self.mesh.devices.flat), self.config.mesh.deterministic)
            self._compiled.update(
                zip(new, compiling.compile_in_parallel(map(self._lower, new), xla_flags), strict=True)
            )
            self.compile_seconds += time.monotonic() - started
        return [self._compiled[program] for program in wanted]

    def _lower(self, program: _Program) -> jax.stages.Lowered:
        batch, state = dict(program.features), self.abstract_state
        if not program.is_training:
            return self._validate.lower(state._replace(optimizer=()), batch)
        votes = jax.ShapeDtypeStruct((self.mesh.size,), np.int32)
        return self._step.lower(
            state._replace(frozen={}), state.frozen, batch, StepScalars.at(0, 0, 0.0), votes
        )

    @functools.cache  # noqa: B019
    def _votes(self, vote: int) -> jax.Array:
        """Returns a global array with one entry per device, in which this host's entries hold `vote`."""
        return make_global_array(
            self._per_device, np.full(len(self.mesh.local_devices), vote, np.int32), (self.mesh.size,)
        )

    def step(
        self, state: State, batch: Microbatches, scalars: StepScalars, vote: int = 0
    ) -> tuple[State, StepMetrics, Any]:
        """Runs one train step. Returns the new state, the metrics, and the highest `vote` of any host.

        The buffers of `state` are donated, except for its frozen weights. Hosts use `vote` to agree on
        stopping or saving without a separate collective.
        """
        scalars = StepScalars(
            *(make_global_array(self._replicated, np.asarray(each), ()) for each in scalars)
        )
        new_state, metrics, max_vote = self.compile(batch)(
            state._replace(frozen={}), state.frozen, batch, scalars, self._votes(vote)
        )
        return new_state._replace(frozen=state.frozen), metrics, max_vote

    def validate(self, state: State, batch: Microbatches) -> Sums:
        """Returns, for the loss and for each metric, its sum over the batch and the weight to divide by."""
        return self._get_or_compile(_Program.of(batch, is_training=False))[0](
            state._replace(optimizer=()), batch
        )


def _with_shardings(shapes: Any, shardings: Any) -> Any:
    return jax.tree.map(
        lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        shapes,
        shardings,
    )


def make_engine(
    config: Config,
    vocabulary: Vocabulary,
    devices: Sequence[Any] | None = None,
    teacher: Config | None = None,
) -> Engine:
    return Engine(config, vocabulary, devices or jax.devices(), teacher)
