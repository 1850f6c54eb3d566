"""Each rule of the table, in a kernel, against float64. On a GPU this checks the real instructions."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

from pallas_ops._core import simt
from pallas_ops._core.card import WARPGROUP
from pallas_ops._core.integers import round_up
from pallas_ops._core.steps import ptx, table, translate
from pallas_ops._core.steps.program import Builder
from tests.scan.oracle import in_float64
from tests.support.accuracy import EXACT_FLOAT32
from tests.support.data import normal

SPECIAL = [0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 1 - 2**-24, 1 + 2**-23, 88.0, 2.0**31, 1e30, np.inf, np.nan]
MAGNITUDES = np.concatenate([SPECIAL, np.geomspace(1e-30, 1e30, 121), np.linspace(0.01, 12, 250)])
FLOATS = np.float32([*MAGNITUDES, *-MAGNITUDES])
SOME_FLOATS = np.float32([sign * x for x in [*SPECIAL, 1e-20, 1e-3, 0.3, 7.7, 1234.5] for sign in (1, -1)])
INTEGERS = np.int32([0, 1, -1, 2, 5, -7, 31, 32, 33, 1000, 2**31 - 1, -(2**31)])
BOOLEANS = np.array([False, True])
COMPLEX = np.complex64([*(normal(20) + 1j * normal(20, seed=1)), 1, 1j, -1, 1e-10 + 1e-10j])


def in_a_kernel(function, *arrays):
    """`function` on each element, with a thread for each."""
    builder = Builder()
    types = [jax.ShapeDtypeStruct((), x.dtype) for x in arrays]
    inputs = [translate.new_input(builder, t) for t in types]
    results = translate.translate(builder, jax.make_jaxpr(function)(*types), inputs)
    is_complex = [len(translate.parts(result)) == 2 for result in results]

    def stored(x):
        return x.to("s32") if x.kind == "pred" else x

    given = [part for x in inputs for part in translate.parts(x)]
    wanted = [stored(part) for result in results for part in translate.parts(result)]
    count = round_up(len(arrays[0]), WARPGROUP)
    planes = [part for x in arrays for part in ([x.real, x.imag] if x.dtype == np.complex64 else [x])]
    planes = [np.resize(x.astype(np.int32) if x.dtype == bool else x, count) for x in planes]

    def body(thread, sources, targets, _):
        place = thread.block * WARPGROUP + thread.index
        loaded = [simt.load(source + place)[0] for source in sources]
        known = {x.number: value != 0 if x.kind == "pred" else value for x, value in zip(given, loaded, strict=True)}
        for target, value in zip(
            targets, ptx.evaluate(builder.program, known, [y.number for y in wanted]), strict=True
        ):
            simt.store(target + place, [value])

    outputs = [jax.ShapeDtypeStruct((count,), {"f32": np.float32, "s32": np.int32}[y.kind]) for y in wanted]
    found = jax.jit(
        lambda planes: simt.launch(body, name="table", blocks=count // WARPGROUP, inputs=planes, outputs=outputs)
    )
    parts = (np.asarray(y)[: len(arrays[0])] for y in found(planes))
    return [next(parts) + 1j * next(parts) if flag else next(parts) for flag in is_complex]


def pairs(values):
    return [np.array(own) for own in zip(*itertools.product(values, values), strict=True)]


def check(functions, *arrays, floor=1e-36, bound=EXACT_FLOAT32):
    """Each element is within the bound, or else `floor`, or else four times XLA's own error in the same dtype."""

    def all_of_them(*args):
        return [function(*args) for function in functions.values()]

    narrow = jax.device_get(jax.jit(jax.vmap(all_of_them))(*arrays))
    results = zip(
        functions, in_a_kernel(all_of_them, *arrays), in_float64(jax.vmap(all_of_them), *arrays), narrow, strict=True
    )
    wrong = {}
    for name, got, exact, xla in results:
        with np.errstate(all="ignore"):
            got, exact, xla = (x if np.iscomplexobj(x) else x.astype(np.float64) for x in (got, exact, xla))
            allowed = np.fmax(bound * abs(exact) + floor, 4 * abs(xla - exact))
            is_close = np.isfinite(got) & np.isfinite(exact) & (abs(got - exact) <= allowed)
        is_right = is_close | (got == xla) | (got == exact) | (np.isnan(got) & (np.isnan(exact) | np.isnan(xla)))
        if not is_right.all():
            wrong[name] = [
                (*(x[n].item() for x in arrays), got[n].item(), exact[n].item()) for n in np.flatnonzero(~is_right)[:3]
            ]
    assert not wrong


def named(names, module=lax):
    return {name: getattr(module, name) for name in names.split()}


OF_ONE_FLOAT = named(
    "neg abs square sign floor ceil round is_finite sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc"
) | {
    "log2": jnp.log2,
    "round to even": jnp.round,
    "integer_pow": lambda x: x**5,
    "a negative power": lambda x: x**-2,
    "to int32": lambda x: jnp.clip(x, -1e9, 1e9).astype(jnp.int32),
}
COMPARISONS = named("eq ne lt le gt ge")
ARITHMETIC = named("add sub mul div rem max min") | {"clamp": lambda x, y: lax.clamp(-abs(y), x, abs(y))}
OF_TWO_FLOATS = COMPARISONS | ARITHMETIC | named("pow atan2") | named("logaddexp hypot copysign", jnp)
BITWISE = {"and": lax.bitwise_and, "or": lax.bitwise_or, "xor": lax.bitwise_xor, "not": lambda x, _: ~x}
OF_INTEGERS = COMPARISONS | ARITHMETIC | BITWISE | named("shift_left shift_right_arithmetic shift_right_logical")
OF_COMPLEX = named("add sub mul div eq ne") | {
    name: lambda x, _, function=function: function(x)
    for name, function in (named("neg abs square real imag conj exp log") | {"integer_pow": lambda x: x**3}).items()
}
ACTIVATIONS = named(
    "relu relu6 leaky_relu elu celu selu gelu silu mish softplus soft_sign sigmoid log_sigmoid hard_sigmoid "
    "hard_silu hard_tanh squareplus sparse_plus",
    nn,
)


def test_functions_of_one_float():
    check(OF_ONE_FLOAT, FLOATS)


def test_functions_of_two_floats():
    check(OF_TWO_FLOATS, *pairs(SOME_FLOATS))


def test_activations():
    check(ACTIVATIONS, FLOATS, floor=1e-7)


def test_derivatives():
    smooth = {name: f for name, f in OF_ONE_FLOAT.items() if name not in ("is_finite", "to int32")}
    check({name: jax.grad(f) for name, f in (smooth | ACTIVATIONS).items()}, FLOATS, floor=1e-6)
    of_two = {name: f for name, f in OF_TWO_FLOATS.items() if name not in COMPARISONS}
    slopes = {(name, n): jax.grad(f, n) for name, f in of_two.items() for n in (0, 1)}
    check(slopes, *pairs(normal(30, scale=3)), floor=1e-6)


@pytest.mark.skipif(not hasattr(lax, "fma"), reason="needs JAX 0.12")
def test_multiply_adds():
    rules = {name: lambda x, y, f=f: f(x, y, x) for name, f in named("fma fmuladd").items()}
    check(rules | {"polynomial": lambda x, y: lax.polynomial(x, [2.0, y, 0.5])}, *pairs(normal(20)), floor=1e-6)


def test_tanh_in_16_bits():
    check({"tanh": jnp.tanh}, FLOATS.astype(jnp.bfloat16), bound=2**-10)


def test_integers_and_booleans():
    check(OF_INTEGERS | {"to float32": lambda x, _: x.astype(jnp.float32)}, *pairs(INTEGERS), floor=0, bound=0)
    check(BITWISE | named("eq ne max min"), *pairs(BOOLEANS), floor=0, bound=0)


def test_complex_numbers():
    check(OF_COMPLEX, *pairs(COMPLEX), floor=1e-7)


@pytest.mark.parametrize(
    ("rules", "checked"),
    [
        (table.FLOAT, OF_ONE_FLOAT | OF_TWO_FLOATS),
        (table.INTEGER, OF_INTEGERS | OF_ONE_FLOAT),
        (table.COMPLEX, OF_COMPLEX),
    ],
    ids=["float", "integer", "complex"],
)
def test_every_rule_is_checked(rules, checked):
    of_derivatives = {"add_any", "one_minus_square", "fma", "fmuladd", "polynomial"}
    assert rules.keys() - of_derivatives - {"complex"} <= checked.keys()
