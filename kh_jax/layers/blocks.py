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
from kh_jax.layers.attention_kernels import AXES, AttentionConfig, AttentionMask, attend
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
    """The hyperparameters that all blocks of one Transformer stack share.

    A user's custom decoder sub-layer, which is a subclass of `Stage`, receives one in its constructor.

    Args:
        width: The model dimension. Hidden states are [batch, position, width].
        heads: The number of attention heads.
        head_width: The dimension of each attention head.
        mlp_width: The hidden dimension of the feed-forward layer.
        activation: The feed-forward layer's activation function.
        gated: Whether the activation is multiplied by a second projection, as in T5 v1.1.
        epsilon: The epsilon of the layer norms.
        dropout: The dropout rate of the stack's input and of each sub-layer's output.
        attention_dropout: The dropout rate of the attention weights.
        activation_dropout: The dropout rate of the feed-forward layer's hidden units.
        execution: The compute dtype, the attention implementation and the mesh.
        norm_first: Whether the norm comes before each sub-layer (pre-norm) or after its residual sum.
        rms_norm: Whether the norms are T5's RMS norms, which have no bias and subtract no mean.
        bias: Whether dense layers have biases.
        attention_bias: If false, the attention projections have no biases, whatever `bias` is.
        scaled_scores: Whether attention logits are divided by the square root of `head_width`.
        output_dropout: Whether dropout is also applied to the stack's final output.
        output_scale: Multiplies the initial weights of each sub-layer's output projection.
    """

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
        """Returns a dense layer with this stack's dtype and sharding, and a Glorot uniform initialisation.

        Args:
            inputs: The size of the input's last axis.
            outputs: The size of the output's last axis.
            axes: The logical axis names of the kernel [inputs, outputs], such as ("width", "units").
            rngs: The source of the initial weights.
            scale: Multiplies the initial weights.
            bias: Whether the layer has a bias. It never has one in a stack without biases.
        """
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
    """Layer norm or RMS norm.

    A sub-layer calls both `pre_norm` and `post_norm`. `BlockConfig.norm_first` decides which one normalises.
    """

    def __init__(self, config: BlockConfig) -> None:
        self.epsilon, self.first = config.epsilon, config.norm_first
        self.scale = nnx.Param(jnp.ones(config.width))
        self.bias = None if config.rms_norm else nnx.Param(jnp.zeros(config.width))

    def __call__(self, x: jax.Array) -> jax.Array:
        return normalize(x, self.scale[...], None if self.bias is None else self.bias[...], self.epsilon)

    def pre_norm(self, x: jax.Array) -> jax.Array:
        """Normalises a sub-layer's input in a pre-norm stack, and otherwise returns it unchanged."""
        return self(x) if self.first else x

    def post_norm(self, x: jax.Array) -> jax.Array:
        """Normalises a sub-layer's residual sum in a post-norm stack, and otherwise returns it unchanged."""
        return x if self.first else self(x)


class KeysValues(NamedTuple):
    """Attention keys and values, each [batch, head, position, head width]."""

    keys: jax.Array
    values: jax.Array


class Attention(nnx.Module):
    """Multi-head attention. With `zero_init_output`, the output projection is initialised to zero."""

    def __init__(self, config: BlockConfig, rngs: nnx.Rngs, zero_init_output: bool = False) -> None:
        self.config, self.execution = config, config.execution
        inner_width = config.heads * config.head_width
        linear = functools.partial(config.linear, rngs=rngs, bias=config.attention_bias)
        input_projection = functools.partial(linear, config.width, inner_width, ("width", "heads"))
        # As in T5, unscaled attention logits are compensated by a smaller initialisation of the queries.
        self.query = input_projection(scale=1 if config.scaled_scores else config.head_width**-0.5)
        self.key = input_projection()
        self.value = input_projection()
        self.output = linear(
            inner_width,
            config.width,
            ("heads", "width"),
            scale=0 if zero_init_output else config.output_scale,
        )

    @property
    def _attention_config(self) -> AttentionConfig:
        config = self.config
        return AttentionConfig(
            config.head_width**-0.5 if config.scaled_scores else 1.0, config.attention_dropout, self.execution
        )

    def init_as_lookup(self, scale: float) -> None:
        """Re-initialises the layer so that a query attends to the inputs that resemble it, and outputs them.

        The key kernel starts equal to the query kernel, and the output kernel as `scale` times the transposed
        value kernel. Attention to a keyphrase needs this kind of matching.
        """
        self.key.kernel[...] = self.query.kernel[...]
        self.output.kernel[...] = scale * self.value.kernel[...].T

    def _split_heads(self, x: jax.Array) -> jax.Array:
        return self.execution.with_logical_constraint(
            x.reshape(*x.shape[:2], self.config.heads, -1).swapaxes(1, 2), *AXES
        )

    def _merge_heads(self, context: jax.Array) -> jax.Array:
        return self.output(context.swapaxes(1, 2).reshape(len(context), context.shape[2], -1))

    def _key_projection(self) -> Projection:
        """Returns the key projection, with no gradient for its bias.

        That bias shifts all logits of a query equally, so its gradient is zero and need not be computed.
        """
        kernel, bias = self.key.arrays()
        return Projection(kernel, jax.lax.stop_gradient(bias))

    def fused_qkv(self, transposed: bool = False) -> Projection:
        """Returns the query, key and value projections as one.

        The three are interleaved head by head, so that the result has the same sharding over heads as each of
        them. Decoding builds it once, before the first step, with the kernel `transposed` to
        [outputs, inputs].
        """

        def join(*arrays: jax.Array) -> jax.Array:
            axis = 0 if transposed else arrays[0].ndim - 1
            parts = [each.T if transposed else each for each in arrays]
            before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
            by_head = [each.reshape(*before, self.config.heads, -1, *after) for each in parts]
            return jnp.concatenate(by_head, axis + 1).reshape(*before, -1, *after)

        return jax.tree.map(join, self.query.arrays(), self._key_projection(), self.value.arrays())

    def project(self, x: jax.Array, fused_qkv: Projection | None = None) -> tuple[jax.Array, KeysValues]:
        """Returns the queries, keys and values of x [batch, position, width], from one fused product.

        This suits short sequences, such as headlines.
        """
        qkv = (fused_qkv or self.fused_qkv())(x, self.query.axes, self.execution)
        queries, keys, values = jnp.split(self._split_heads(qkv), 3, axis=-1)
        return queries, KeysValues(keys, values)

    def project_separately(self, x: jax.Array) -> tuple[jax.Array, KeysValues, jax.Array]:
        """Returns the queries, keys and values of x from three products, and x for the residual connection.

        This suits long sequences, such as articles. Each product already saturates the device, and a fused
        result would have to be copied into three arrays for the attention kernel.
        """
        for_queries, for_keys, for_values, x = fan_out(x, 4, self.execution)
        keys = self._key_projection()(for_keys, self.key.axes, self.execution)
        queries, keys, values = map(
            self._split_heads, (self.query(for_queries), keys, self.value(for_values))
        )
        return queries, KeysValues(keys, values), x

    def self_attend(
        self, queries: jax.Array, self_kv: KeysValues, mask: AttentionMask, dropout: Dropout
    ) -> jax.Array:
        """Returns the self-attention output [batch, position, width] for projected queries, keys
        and values.
        """
        return self._merge_heads(attend(self._attention_config, queries, *self_kv, mask, dropout)[0])

    def keys_values(self, memory: jax.Array) -> KeysValues:
        """Projects `memory` [batch, position, width] to keys and values."""
        keys = self._key_projection()(memory, self.key.axes, self.execution)
        return KeysValues(self._split_heads(keys), self._split_heads(self.value(memory)))

    def __call__(
        self,
        x: jax.Array,
        memory: jax.Array | KeysValues,
        mask: AttentionMask,
        dropout: Dropout,
        return_weights: bool = False,
    ) -> tuple[jax.Array, jax.Array | None]:
        """Cross-attention from x [row, query, width] to a memory.

        Several rows of x may share one memory, as the beams and keyphrases of an article do. Several memories
        may also share one row, as when an article attends to each of its keyphrases. The output then has a
        row for each memory.

        Returns:
            The output [row, query, width], and the attention weights [row, query, position] averaged over
            heads. The weights are None unless `return_weights`.
        """
        memory = memory if isinstance(memory, KeysValues) else self.keys_values(memory)
        batch = len(memory.keys)
        queries = self.query(x)
        if len(x) < batch:
            queries = jnp.repeat(queries, batch // len(x), axis=0)
        shape = (*queries.shape[:2], -1)
        queries = self._split_heads(queries.reshape(batch, -1, queries.shape[-1]))
        context, weights = attend(self._attention_config, queries, *memory, mask, dropout, return_weights)
        return self._merge_heads(context).reshape(shape), None if weights is None else weights.mean(
            1
        ).reshape(shape)


class FeedForward(nnx.Module):
    def __init__(self, config: BlockConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        input_projection = functools.partial(
            config.linear, config.width, config.mlp_width, ("width", "units"), rngs
        )
        self.expand = input_projection()
        self.gate = input_projection() if config.gated else None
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
    """Applies the activation, the gate and dropout.

    These are a block's largest activations, so they are rematerialised. The backward pass keeps only the
    arguments, in the compute dtype, and recomputes the float32 intermediates and the dropout mask.
    """
    hidden = config.activation(to_float32(expanded))
    hidden = hidden if gate is None else hidden * gate
    return dropout(hidden, config.activation_dropout).astype(expanded.dtype)
