"""Random steps. Their arrays have three axes, of which the last is a lane too, or else a lane's own, or a row.

No operation magnifies an error, and none branches on a computed value, so that float64 is a fair judge at any size.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

from tests.comparison.case import Arrays, pick
from tests.support.data import normal


@jax.custom_jvp
def _with_other_slope(x):
    return jnp.tanh(x)


_with_other_slope.defjvp(lambda xs, dxs: (_with_other_slope(*xs), dxs[0] / (1 + xs[0] ** 2)))


@jax.custom_vjp
def _with_half_the_gradient(x):
    return x


_with_half_the_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent / 2,))


def _at_least_float32(x):
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _turned(a, b):
    z = lax.complex(_at_least_float32(a), _at_least_float32(b))
    return ((z * (0.25 + 0.5j)).real + jnp.exp(1j * z.imag).imag / 4).astype(a.dtype)


ELEMENTWISE = [
    lambda a, b: (a + b) / 2,
    lambda a, b: nn.sigmoid(a) * jnp.tanh(b),
    lambda a, b: jnp.logaddexp(a, b) - 0.75,
    lambda a, b: nn.softplus(a) / 2 + jnp.sin(b) / 2,
    lambda a, b: a * lax.rsqrt(4 + a**2 + b**2),
    lambda a, b: jnp.exp(-(a**2)) * jnp.tanh(b) / 2,
    lambda a, b: jnp.log1p(a**2) / 2 + jnp.arctan(b) / 2,
    lambda a, b: nn.gelu(a, approximate=False) / 4 + nn.silu(b) / 2,
    lambda a, b: _with_half_the_gradient(_with_other_slope(a) + b) / 2,
    lambda a, b: (lax.stop_gradient(a) + b) / 2,
    _turned,
]


def _shifted(rng, x):
    shift = min(pick(rng, 1, 1, 2, 5, 37), x.shape[-1] - 1)
    return pick(
        rng,
        lambda: jnp.roll(x, shift, -1),
        lambda: jnp.roll(x, -shift, -1),
        lambda: jnp.pad(x[..., shift:], [(0, 0), (0, 0), (0, shift)], constant_values=0.5),
        lambda: jnp.concatenate([x[..., :shift], x[..., :-shift]], -1),
        lambda: x.at[..., 0].set(x[..., -1]),
    )()


def _reduced(rng, x):
    whole = pick(
        rng,
        lambda: x.mean(-1, keepdims=True),
        lambda: nn.logsumexp(x, -1, keepdims=True) - round(math.log(x.shape[-1])),
        lambda: (nn.softmax(x / 4) * jnp.tanh(x)).sum(-1, keepdims=True),
    )()
    return (x + whole) / 2


def _paired(rng, x, matrix):
    return pick(
        rng,
        lambda: nn.logsumexp(x[..., None] + matrix[None, None], -2) - round(math.log(x.shape[-1])),
        lambda: (x[..., None] * nn.softmax(_at_least_float32(matrix), 0).astype(x.dtype)[None, None]).sum(-2),
        lambda: jnp.tanh(x[..., None] / 2 + x[..., None, :] / 4).mean(-1),
    )()


def _cut(flat, shapes):
    pieces = jnp.split(flat, np.cumsum([math.prod(shape) for shape in shapes[:-1]], dtype=int))
    return list(map(jnp.reshape, pieces, shapes))


@dataclasses.dataclass(frozen=True)
class RandomLoop:
    """Its data, its weights and its results are one vector each, so that no small array is judged by itself."""

    seed: int
    length: int
    shape: tuple[int, int, int]
    dtype: str = "float32"
    carries: int = 1
    operations: int = 3
    coupling: tuple[str, ...] = ()  # along the last axis: any of "shifts", "sums" and "pairs"
    reverse: bool = False
    axis: int = 0

    def _shapes(self):
        """Of one step's inputs, and of the weights. Some broadcast."""
        rng = np.random.default_rng([self.seed, 0])

        def shared():
            return tuple(pick(rng, size, size, 1) for size in self.shape)

        weights = [(1, *shared()[1:]), shared(), (1, 1, 1)]
        matrices = [self.shape[-1:] * 2] if "pairs" in self.coupling else []
        return [self.shape, *(shared() for _ in range(rng.integers(3)))], weights + matrices

    def _stream(self, shape):
        return tuple(np.insert(shape, self.axis % 4, self.length))

    def arrays(self, seed=0):
        xs, weights = self._shapes()
        size = self.carries * math.prod(self.shape) + self.length * sum(map(math.prod, xs))
        data = normal(size, self.dtype, [self.seed, seed, 0])
        weights = normal(sum(map(math.prod, weights)), self.dtype, [self.seed, seed, 1])
        resets = normal(self._stream((self.shape[0], 1, 1)), seed=[self.seed, seed, 2]) > 1
        results = jax.eval_shape(lambda *args: self.function(_only_types, *args), data, weights, resets)
        return Arrays(data, weights, resets, normal(results.shape, self.dtype, [self.seed, seed, 3]))

    def _step(self, weights, carry, inputs):
        rng = np.random.default_rng([self.seed, 1])
        states, count, earlier = carry
        xs, is_reset = inputs
        if rng.random() < 0.3:
            states = [jnp.where(is_reset, weights[0], h) for h in states]
        wide = states[0].dtype
        given = [*xs, *weights[:3], earlier, (count % 3 == 0).reshape(1, 1, 1)]
        values = [x.astype(wide) for x in given]

        # Each state's new value comes from its old one, and from any that were computed before, or that come later.
        new_states = []
        for value in states:
            for _ in range(self.operations):
                pair = [value, pick(rng, *values, *values[-2:], pick(rng, *states))][:: pick(rng, 1, -1)]
                value = pick(rng, *ELEMENTWISE)(*jnp.broadcast_arrays(*pair))
                values.append(value)
            for kind in self.coupling:
                value = (
                    _paired(rng, value, weights[3].astype(wide)) if kind == "pairs" else _COUPLINGS[kind](rng, value)
                )
            new_states.append(0.75 * value + 0.25 * xs[0].astype(wide))

        outputs = [
            pick(rng, new_states[-1], values[-1]),
            (new_states[0] * values[rng.integers(len(xs))]).mean(-1, keepdims=True),
        ]
        outputs = [y.astype(xs[0].dtype) for y in pick(rng, outputs, outputs[:1], outputs[:1], outputs[1:], [])]
        return (new_states, count + 1, xs[0]), outputs

    def function(self, scan, data, weights, resets):
        rng = np.random.default_rng([self.seed, 2])
        x_shapes, weight_shapes = self._shapes()
        arrays = _cut(data, [*[self.shape] * self.carries, *map(self._stream, x_shapes)])
        weights = _cut(weights, weight_shapes)
        wide = pick(rng, data.dtype, *[jnp.promote_types(data.dtype, jnp.float32)] * 3)
        init = [h.astype(wide) for h in arrays[: self.carries]], jnp.int32(0), jnp.zeros(self.shape, data.dtype)

        def step(carry, inputs):
            return self._step(weights, carry, inputs)

        step = jax.checkpoint(step) if rng.random() < 0.2 else step
        (states, *_), ys = scan(step, init, (arrays[self.carries :], resets), reverse=self.reverse, axis=self.axis)
        results = ys if ys and rng.random() < 0.3 else [*states, *ys]
        return jnp.concatenate([y.ravel().astype(data.dtype) for y in results])


_COUPLINGS = {"shifts": _shifted, "sums": _reduced}


def _only_types(step, init, xs, reverse, axis):
    carry, ys = step(init, jax.tree.map(lambda x: jnp.take(x, 0, axis), xs))
    length = jax.tree.leaves(xs)[0].shape[axis]
    return carry, [jnp.broadcast_to(y, (length, *y.shape)) for y in ys]


def _linear(earlier, later):
    return later[0] * earlier[0], later[0] * earlier[1] + later[1]


def _in_logarithms(earlier, later):
    return later[0] + earlier[0], jnp.logaddexp(later[0] + earlier[1], later[1])


def _with_matrices(earlier, later):
    return jnp.matmul(later[0], earlier[0], precision="highest"), (later[0] * earlier[1]).sum(-1)[..., None, :] + later[
        1
    ]


@dataclasses.dataclass(frozen=True)
class RandomAssociative:
    """A linear recurrence in one of several algebras, with the interface of `RandomLoop`."""

    seed: int
    length: int
    lanes: tuple[int, int]
    dtype: str = "float32"
    algebra: str = "real"
    reverse: bool = False
    axis: int = 0
    ALGEBRAS = "real", "shared gate", "complex", "logarithms", "matrices"

    @property
    def _shape(self):
        return tuple(np.insert(self.lanes, self.axis, self.length))

    def arrays(self, seed=0):
        data = normal((2, *self._shape), self.dtype, [self.seed, seed, 0])
        return Arrays(data, normal(4, self.dtype, [self.seed, seed, 1]), None, normal(self._shape, self.dtype, seed))

    def function(self, associative_scan, data, weights, _):
        a, x = _at_least_float32(data)
        weights = weights.astype(a.dtype)
        gate = nn.sigmoid(a + weights[0] / 4 + 2)
        x = x * weights[1] + jnp.tanh(a * weights[2] + weights[3])

        def states(combine, *elements):
            return associative_scan(combine, elements, self.reverse, self.axis)[1]

        match self.algebra:
            case "real":
                y = states(_linear, gate, x)
            case "shared gate":
                y = states(_linear, gate.mean(0 if self.axis else 1, keepdims=True), x)
            case "complex":
                y = states(_linear, gate * jnp.exp(1j * a), lax.complex(x, a)).real
            case "logarithms":
                y = states(_in_logarithms, jnp.log(gate), x)
            case _:
                turn = jnp.stack([jnp.cos(a), -jnp.sin(a), jnp.sin(a), jnp.cos(a)], -1).reshape(*a.shape, 2, 2)
                y = states(_with_matrices, turn * gate[..., None, None], jnp.stack([x, a], -1)[..., None, :])[..., 0, 1]
        return y.astype(data.dtype)
