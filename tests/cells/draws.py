"""Random cells, for `tests.comparison`. Each is a random expression, with states that stay small."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_ops
from tests.cells.steps import FEATURES, Draw
from tests.comparison.case import Arrays, Case, pick, size
from tests.rnn import draws as engine
from tests.support.accuracy import BOUNDS, DTYPES

# All are smooth, so that no rounding changes a branch.
_SQUASHES = {
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "sin": jnp.sin,
    "soft_sign": lambda x: x * lax.rsqrt(1 + x * x),
    "softplus": lambda x: jnp.tanh(jax.nn.softplus(x)),
}
_UPDATES = {
    "gated": lambda old, new, gate: old + jax.nn.sigmoid(gate) * (new - old),
    "leaky": lambda old, new, gate: 0.5 * old + new * jax.nn.sigmoid(gate),
    "product": lambda old, new, gate: new + 0.25 * old * jnp.tanh(gate),
}
_PRODUCTS = "one", "one for each gate", "joined to x"
_MASKS = None, "resets", "holds", "blends"


@dataclasses.dataclass(frozen=True)
class Recipe:
    gates: int
    products: str
    mask: str | None
    has_bias: bool
    squashes_operand: bool
    updates: tuple  # for each state, the names of its squash and of its update
    outputs: tuple  # of states

    def sums(self, weights, h, x):
        if self.products == "joined to x":
            return jnp.split(jnp.concatenate([x, h], -1) @ weights["matrix"], self.gates, -1)
        if self.products == "one":
            return jnp.split(x + h @ weights["matrix"], self.gates, -1)
        pairs = zip(jnp.split(x, self.gates, -1), jnp.split(weights["matrix"], self.gates, -1), strict=True)
        return [own + h @ matrix for own, matrix in pairs]

    def step(self, weights, carry, inputs):
        x, flag = inputs
        flag = flag[:, None]
        states = [jnp.where(flag, 0, state) for state in carry] if self.mask == "resets" else list(carry)
        sums = self.sums(weights, jnp.tanh(states[-1]) if self.squashes_operand else states[-1], x)
        if self.has_bias:
            sums = list(map(jnp.add, sums, jnp.split(weights["bias"], self.gates, -1)))
        # Each state reads the one before it, so that all are in one circle. The last also reads every gate.
        last = states[-1]
        for number, (squash, update) in enumerate(self.updates):
            total = sums[number % self.gates] + 0.5 * last
            if number == len(states) - 1:
                total += 0.5 * sum(map(jnp.tanh, sums))
            gate = sums[0] if number % 2 else sums[-1]
            states[number] = last = _UPDATES[update](states[number], _SQUASHES[squash](total), gate)
        if self.mask == "holds":
            states = [jnp.where(flag, old, new) for old, new in zip(carry, states, strict=True)]
        if self.mask == "blends":
            share = flag.astype(x.dtype)
            states = [share * old + (1 - share) * new for old, new in zip(carry, states, strict=True)]
        return states, [states[number] for number in self.outputs]


def draw(rng, large):
    hidden = engine.hidden_units(rng, large, least=9)
    batch = size(rng, min(3000, 150_000 // hidden) if large else 9)
    steps = size(rng, min(60, 2e8 // (batch * hidden * (hidden + 200))) if large else 5, 2)
    dtype = pick(rng, *DTYPES)
    states = int(rng.integers(1, 5))
    recipe = Recipe(
        gates=int(rng.integers(1, 5)),
        products=pick(rng, *_PRODUCTS),
        mask=pick(rng, *_MASKS),
        has_bias=rng.random() < 0.5,
        squashes_operand=rng.random() < 0.3,
        updates=tuple((pick(rng, *_SQUASHES), pick(rng, *_UPDATES)) for _ in range(states)),
        outputs=tuple(number for number in range(states) if rng.random() < 0.6),
    )
    reverse = rng.random() < 0.3
    axis = 1 if rng.random() < 0.3 else 0

    def arrays(seed):
        new = Draw(steps, batch, hidden, dtype, seed)
        is_joined = recipe.products == "joined to x"
        rows = hidden + FEATURES if is_joined else hidden
        weights = {"matrix": new.matrix(recipe.gates, rows, scale=0.5)}
        if recipe.has_bias:
            weights["bias"] = new.parameter(recipe.gates)
        x = new.features() if is_joined else new.stream(recipe.gates)
        init, d_final = ([new.state() for _ in range(states)] for _ in range(2))
        d_ys = [new.stream().swapaxes(0, axis) for _ in recipe.outputs]
        return Arrays((init, x.swapaxes(0, axis)), weights, new.flags(0.3).swapaxes(0, axis), (d_final, d_ys))

    def function(data, weights, flags, **settings):
        def step(carry, inputs):
            return recipe.step(weights, carry, inputs)

        return pallas_ops.scan(step, data[0], (data[1], flags), reverse=reverse, axis=axis, **settings)

    def expected(data, weights, flags, cotangents):
        def both(data, weights, cotangents):
            results, pull_back = jax.vjp(lambda *args: function(*args, flags, implementation="xla"), data, weights)
            return results, pull_back(cotangents)

        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            wide = jax.tree.map(lambda x: x.astype(np.float64), (data, weights, cotangents))
            return jax.device_get(jax.jit(both)(*wide))

    return Case(
        f"{batch} sequences of {steps} steps, {hidden} units, {dtype}, {reverse=}, {axis=}, {recipe}",
        function,
        arrays,
        expected,
        lambda _: BOUNDS[dtype],
        {
            "odd width": hidden % 2,
            "no outputs": not recipe.outputs,
            "four gates": recipe.gates == 4,
            "four states": states == 4,
            **{f"products: {name}": recipe.products == name for name in _PRODUCTS},
            **{f"a mask that {name}": recipe.mask == name for name in _MASKS if name},
        },
        may_magnify=True,
    )


def branches(plans):
    found = engine.branches([own.tiling for own in plans])
    return {name: taken for name, taken in found.items() if "projection" not in name and "products'" not in name}
