"""The parts of a Transformer block: normalisation, attention and the feed-forward layer."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.devices.precision import to_float32
from kh_jax.devices.sharding import Axes
from kh_jax.layers.attention_kernels import AXES, AttentionMask, Scoring, attend
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import Linear, Projection, fan_out
from kh_jax.layers.norm import normalize

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
}


@dataclass(frozen=True)
class BlockConfig:
    """What the blocks of one stack have in common. `output_scale` multiplies the first weights of each
    sub-layer's last projection. With `output_dropout`, the stack's result is dropped out too."""

    width: int
    heads: int
    head_width: int
    mlp_width: int
    activation: Callable[[jax.Array], jax.Array]
    gated: bool
    epsilon: float
    dropout: float
    attention_dropout: float
    activation_dropout: float
    execution: Execution
    norm_first: bool = True
    rms_norm: bool = False
    bias: bool = True
    attention_bias: bool = True
    scaled_scores: bool = True
    output_dropout: bool = False
    output_scale: float = 1.0

    def linear(
        self, inputs: int, outputs: int, axes: Axes, rngs: nnx.Rngs, scale: float = 1.0, bias: bool = True
    ) -> Linear:
        init = nnx.initializers.variance_scaling(scale**2, "fan_avg", "uniform")
        return Linear(
            inputs,
            outputs,
            init=init,
            execution=self.execution,
            rngs=rngs,
            axes=axes,
            bias=bias and self.bias,
        )


class Norm(nnx.Module):
    def __init__(self, config: BlockConfig) -> None:
        self.epsilon, self.first = config.epsilon, config.norm_first
        self.scale = nnx.Param(jnp.ones(config.width))
        self.bias = None if config.rms_norm else nnx.Param(jnp.zeros(config.width))

    def __call__(self, x: jax.Array) -> jax.Array:
        return normalize(x, self.scale[...], None if self.bias is None else self.bias[...], self.epsilon)

    def before(self, x: jax.Array) -> jax.Array:
        """A sub-layer's input. The norm stands either here or in `after`."""
        return self(x) if self.first else x

    def after(self, x: jax.Array) -> jax.Array:
        """The sum of a sub-layer's input and output."""
        return x if self.first else self(x)


class KeysValues(NamedTuple):
    """Each is [batch, head, position, head width]."""

    keys: jax.Array
    values: jax.Array


class Attention(nnx.Module):
    """Multi-head attention. A `silent` one starts with a zero output."""

    def __init__(self, config: BlockConfig, rngs: nnx.Rngs, silent: bool = False) -> None:
        self.config, self.execution = config, config.execution
        inner = config.heads * config.head_width
        linear = functools.partial(config.linear, rngs=rngs, bias=config.attention_bias)
        into_heads = functools.partial(linear, config.width, inner, ("width", "heads"))
        # Where the scores are left unscaled, the queries start small to make up for it.
        self.query = into_heads(scale=1 if config.scaled_scores else config.head_width**-0.5)
        self.key = into_heads()
        self.value = into_heads()
        self.output = linear(
            inner, config.width, ("heads", "width"), scale=0 if silent else config.output_scale
        )

    @property
    def _scoring(self) -> Scoring:
        config = self.config
        return Scoring(
            config.head_width**-0.5 if config.scaled_scores else 1.0, config.attention_dropout, self.execution
        )

    def start_as_lookup(self, scale: float) -> None:
        """Ties the first weights, so that a query finds the key that resembles it and passes that on in its
        own direction: what reading a keyphrase needs."""
        self.key.kernel[...] = self.query.kernel[...]
        self.output.kernel[...] = scale * self.value.kernel[...].T

    def _split(self, x: jax.Array) -> jax.Array:
        return self.execution.with_logical_constraint(
            x.reshape(*x.shape[:2], self.config.heads, -1).swapaxes(1, 2), *AXES
        )

    def _merge(self, mixed: jax.Array) -> jax.Array:
        return self.output(mixed.swapaxes(1, 2).reshape(len(mixed), mixed.shape[2], -1))

    def _keys(self) -> Projection:
        """The keys' bias moves all of a query's scores alike. Its gradient is zero, so none is summed."""
        kernel, bias = self.key.arrays()
        return Projection(kernel, jax.lax.stop_gradient(bias))

    def joined(self, transposed: bool = False) -> Projection:
        """The three projections as one, head by head, so that it splits over devices as they do. A decoding
        loop makes this once, before its first step, with the kernel `transposed` to [outputs, inputs]."""

        def join(*three: jax.Array) -> jax.Array:
            axis = 0 if transposed else three[0].ndim - 1
            parts = [each.T if transposed else each for each in three]
            before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
            by_head = [each.reshape(*before, self.config.heads, -1, *after) for each in parts]
            return jnp.concatenate(by_head, axis + 1).reshape(*before, -1, *after)

        return jax.tree.map(join, self.query.arrays(), self._keys(), self.value.arrays())

    def project(self, x: jax.Array, joined: Projection | None = None) -> tuple[jax.Array, KeysValues]:
        """The queries, keys and values of a headline x [batch, position, width], by one product."""
        all_three = (joined or self.joined())(x, self.query.axes, self.execution)
        queries, keys, values = jnp.split(self._split(all_three), 3, axis=-1)
        return queries, KeysValues(keys, values)

    def project_long(self, x: jax.Array) -> tuple[jax.Array, KeysValues, jax.Array]:
        """The same for an article, by three products: each fills the device, and one result would have to be
        copied apart for the attention kernel. x comes back too, for a residual connection to use."""
        for_queries, for_keys, for_values, x = fan_out(x, 4, self.execution)
        keys = self._keys()(for_keys, self.key.axes, self.execution)
        queries, keys, values = map(self._split, (self.query(for_queries), keys, self.value(for_values)))
        return queries, KeysValues(keys, values), x

    def mix(self, queries: jax.Array, own: KeysValues, mask: AttentionMask, dropout: Dropout) -> jax.Array:
        """Self-attention, from the projections to [batch, position, width]."""
        return self._merge(attend(self._scoring, queries, *own, mask, dropout)[0])

    def keys_values(self, memory: jax.Array) -> KeysValues:
        """Projects memory [batch, position, width]."""
        keys = self._keys()(memory, self.key.axes, self.execution)
        return KeysValues(self._split(keys), self._split(self.value(memory)))

    def __call__(
        self,
        x: jax.Array,
        memory: jax.Array | KeysValues,
        mask: AttentionMask,
        dropout: Dropout,
        return_weights: bool = False,
    ) -> tuple[jax.Array, jax.Array | None]:
        """Attention from x [row, query, width] to a memory: the output, and if asked for the heads' mean
        weights [row, query, position].

        Several rows may share a memory, as an article's beams and keyphrases do. Or several memories may
        share a row, as the keyphrases that one article reads do; the result then has a row for each.
        """
        memory = memory if isinstance(memory, KeysValues) else self.keys_values(memory)
        batch = len(memory.keys)
        queries = self.query(x)
        if len(x) < batch:
            queries = jnp.repeat(queries, batch // len(x), axis=0)
        shape = (*queries.shape[:2], -1)
        queries = self._split(queries.reshape(batch, -1, queries.shape[-1]))
        mixed, weights = attend(self._scoring, queries, *memory, mask, dropout, return_weights)
        return self._merge(mixed).reshape(shape), None if weights is None else weights.mean(1).reshape(shape)


class FeedForward(nnx.Module):
    def __init__(self, config: BlockConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        widen = functools.partial(config.linear, config.width, config.mlp_width, ("width", "units"), rngs)
        self.expand = widen()
        self.gate = widen() if config.gated else None
        self.output = config.linear(
            config.mlp_width, config.width, ("units", "width"), rngs, config.output_scale
        )

    def __call__(self, x: jax.Array, dropout: Dropout) -> jax.Array:
        gate = None if self.gate is None else self.gate(x)
        return self.output(_activate(self.config, self.expand(x), gate, dropout))


@functools.partial(jax.checkpoint, static_argnums=(0,))
def _activate(
    config: BlockConfig, expanded: jax.Array, gate: jax.Array | None, dropout: Dropout
) -> jax.Array:
    """These are a block's widest activations. The backward pass keeps the arguments in the compute dtype, and
    recomputes the float32 intermediates and the dropout mask."""
    hidden = config.activation(to_float32(expanded))
    hidden = hidden if gate is None else hidden * gate
    return dropout(hidden, config.activation_dropout).astype(expanded.dtype)
