"""The parts of a Transformer block: normalisation, attention and the feed-forward layer."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.layers import attention_kernels
from kh_jax.layers.attention_kernels import Kernel, Visible
from kh_jax.layers.dropout import Noise
from kh_jax.layers.linear import Linear, contract, on_cpu
from kh_jax.layers.placement import current_placement

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
}


@dataclass(frozen=True)
class Style:
    """What the blocks of one stack have in common. `t5` means no biases, RMS norm and unscaled scores.
    `output_scale` multiplies the first weights of each sub-layer's last projection."""

    width: int
    heads: int
    head_width: int
    hidden: int
    activation: str
    gated: bool
    t5: bool
    epsilon: float
    dropout: float
    attention_dropout: float
    activation_dropout: float
    dtype: str
    norm_first: bool = True
    attention_bias: bool = True
    output_scale: float = 1.0
    kernel: Kernel = "plain"

    def linear(
        self, inputs: int, outputs: int, rngs: nnx.Rngs, scale: float = 1.0, bias: bool = True
    ) -> Linear:
        init = nnx.initializers.variance_scaling(scale**2, "fan_avg", "uniform")
        return Linear(inputs, outputs, init=init, dtype=self.dtype, rngs=rngs, bias=bias and not self.t5)


class Norm(nnx.Module):
    def __init__(self, style: Style) -> None:
        self.epsilon, self.first = style.epsilon, style.norm_first
        self.scale = nnx.Param(jnp.ones(style.width))
        self.bias = None if style.t5 else nnx.Param(jnp.zeros(style.width))

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.bias is not None:
            x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon) * self.scale[...]
        return x if self.bias is None else x + self.bias[...]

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

    def __init__(self, style: Style, rngs: nnx.Rngs, silent: bool = False) -> None:
        self.style = style
        inner = style.heads * style.head_width
        linear = functools.partial(style.linear, bias=style.attention_bias)
        # T5 leaves the scores unscaled, and starts its queries small to make up for it.
        self.query = linear(style.width, inner, rngs, style.head_width**-0.5 if style.t5 else 1)
        self.key = linear(style.width, inner, rngs)
        self.value = linear(style.width, inner, rngs)
        self.output = linear(inner, style.width, rngs, 0 if silent else style.output_scale)

    def start_as_lookup(self, scale: float) -> None:
        """Ties the first weights, so that a query finds the key that resembles it and passes that on in its
        own direction: what reading a keyphrase needs."""
        self.key.kernel[...] = self.query.kernel[...]
        self.output.kernel[...] = scale * self.value.kernel[...].T

    def _heads(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:2], self.style.heads, -1).swapaxes(1, 2)

    def keys_values(self, memory: jax.Array) -> KeysValues:
        """Projects memory [batch, position, width]."""
        return KeysValues(self._heads(self.key(memory)), self._heads(self.value(memory)))

    def __call__(
        self,
        x: jax.Array,
        memory: jax.Array | KeysValues,
        visible: Visible,
        noise: Noise,
        explicit: bool = False,
    ) -> tuple[jax.Array, jax.Array | None]:
        """Returns the output, shaped like x [..., width], and if `explicit` the heads' mean weights
        [..., position]. The rows of x are dealt evenly to the memory's batch, so that beams read one copy."""
        style, batch = self.style, len(memory.keys if isinstance(memory, KeysValues) else memory)
        queries = self.query(x.reshape(batch, -1, style.width))
        queries = self._heads(queries if style.t5 else queries * style.head_width**-0.5)
        if isinstance(memory, KeysValues):
            mixed, weights = self._read(queries, memory, visible, noise, explicit)
        elif self._spares_projecting(queries.shape[2], memory.shape[1]) and visible.bias is None:
            mixed, weights = self._read_unprojected(queries, memory, visible, noise)
        else:
            mixed, weights = self._read(queries, self.keys_values(memory), visible, noise, explicit)
        mean = weights.mean(1).reshape(*x.shape[:-1], -1) if explicit and weights is not None else None
        return self.output(mixed.swapaxes(1, 2).reshape(*x.shape[:-1], -1)), mean

    def _read(
        self, queries: jax.Array, memory: KeysValues, visible: Visible, noise: Noise, explicit: bool
    ) -> tuple[jax.Array, jax.Array | None]:
        style = self.style
        arguments = queries, *memory, visible, noise, style.attention_dropout, style.dtype
        if not explicit and attention_kernels.suits(style.kernel, queries, memory.keys, visible):
            return attention_kernels.fused(style.kernel, *arguments), None
        return attention_kernels.plain(*arguments)

    def _spares_projecting(self, queries: int, keys: int) -> bool:
        """Whether `_read_unprojected` takes fewer multiplications, on the hardware where it was timed."""
        style = self.style
        projected = keys * style.head_width * (style.width + queries)
        unprojected = queries * style.width * (style.head_width + keys)
        return (
            unprojected < 0.7 * projected
            and style.dtype == "float32"
            and on_cpu()
            and not current_placement()
        )

    def _read_unprojected(
        self, queries: jax.Array, memory: jax.Array, visible: Visible, noise: Noise
    ) -> tuple[jax.Array, jax.Array]:
        """The same attention, with the projections moved from the article's many positions to the headline's
        few: q(mK)' is (qK')m', and w(mV) is (wm)V. The keys' bias cancels in the softmax."""
        style, (batch, heads, length, _) = self.style, queries.shape
        key, value = (each.kernel[...].reshape(style.width, heads, -1) for each in (self.key, self.value))
        wide = contract("bhqd,whd->bhqw", queries, key, style.dtype).reshape(batch, 1, heads * length, -1)
        mixed, weights = attention_kernels.plain(
            wide, memory[:, None], memory[:, None], visible, noise, style.attention_dropout, style.dtype
        )
        mixed, weights = (each.reshape(batch, heads, length, -1) for each in (mixed, weights))
        mixed = contract("bhqw,whd->bhqd", mixed, value, style.dtype)
        if self.value.bias is not None:
            kept = noise.dropout(weights, style.attention_dropout).sum(-1, keepdims=True)
            mixed += kept * self.value.bias[...].reshape(heads, 1, -1)
        return mixed, weights


class FeedForward(nnx.Module):
    def __init__(self, style: Style, rngs: nnx.Rngs) -> None:
        self.style = style
        self.expand = style.linear(style.width, style.hidden, rngs)
        self.gate = style.linear(style.width, style.hidden, rngs) if style.gated else None
        self.output = style.linear(style.hidden, style.width, rngs, style.output_scale)

    def __call__(self, x: jax.Array, noise: Noise) -> jax.Array:
        hidden = ACTIVATIONS[self.style.activation](self.expand(x))
        if self.gate is not None:
            hidden *= self.gate(x)
        return self.output(noise.dropout(hidden, self.style.activation_dropout))
