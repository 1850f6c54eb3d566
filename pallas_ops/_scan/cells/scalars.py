"""Runs elementwise equations, which were traced for whole arrays, on scalars. Their derivative rules come along."""

import functools
from collections.abc import Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core import JaxprEqn, Literal, Var

from pallas_ops._core import meshes
from pallas_ops._core.steps.moves import Unsupported
from pallas_ops._core.steps.translate import ANNOTATIONS, BODIES, Atom, type_of, where
from pallas_ops._core.trees import Arrays
from pallas_ops._scan.apart.body import function_of, size
from pallas_ops._scan.cells import units


def is_float(array: jax.Array | jax.core.ShapedArray | jax.ShapeDtypeStruct) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def of_unit(unit: units.Unit, inputs: Mapping[int, jax.Array]) -> Arrays:
    """Every scalar of a unit, from its elements and its products."""
    values: list[jax.Array] = []
    calls: dict[Hashable, Arrays] = {}  # A rule with several results must run once, with all of their cotangents.
    for number, scalar in enumerate(unit.scalars):
        if isinstance(scalar, units.Constant):
            values.append(jnp.asarray(np.frombuffer(scalar.bits, scalar.dtype)[0]))
        elif isinstance(scalar, units.Applied):
            call = scalar.what, scalar.operands
            if call not in calls:
                calls[call] = _apply(scalar.equation, [values[n] for n in scalar.operands], keeps_rules=True)
            values.append(calls[call][scalar.result])
        else:
            values.append(inputs[number])
    return values


def evaluate(jaxpr: core.Jaxpr, arguments: Arrays, *, keeps_rules: bool) -> Arrays:
    """Each scalar stands for an array's element at the same place, counting axes from the last."""
    if any(np.size(value) != 1 or isinstance(value, jax.core.Tracer) for value in jaxpr.consts):
        raise Unsupported("a derivative rule that closes over an array")
    constants = [jnp.asarray(np.asarray(value).reshape(())) for value in jaxpr.consts]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atom: Atom) -> jax.Array:
        return values[atom] if isinstance(atom, Var) else jnp.asarray(np.asarray(atom.val).astype(type_of(atom).dtype))

    for equation in jaxpr.eqns:
        results = _apply(equation, list(map(read, equation.invars)), keeps_rules=keeps_rules)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(equation: JaxprEqn, operands: Arrays, *, keeps_rules: bool) -> Arrays:
    name = equation.primitive.name
    operands = meshes.vary_alike(operands)
    if name in units.CUSTOM and keeps_rules:
        return _with_rule(equation, operands)
    if name in BODIES:
        return evaluate(equation.params[BODIES[name]], operands, keeps_rules=keeps_rules)
    if name in ANNOTATIONS or _keeps_last_axes(equation):
        return operands
    if name == "convert_element_type":
        (x,) = operands
        return [x if x.dtype == equation.params["new_dtype"] else x.astype(equation.params["new_dtype"])]
    if name not in units.ELEMENTWISE:
        raise Unsupported(f"{where(equation)} in a derivative rule of a cell")
    return [equation.primitive.bind(*operands, **equation.params)]


def _keeps_last_axes(equation: JaxprEqn) -> bool:
    if equation.primitive is lax.reduce_sum_p:  # JAX sums over no axes where it transposes a change of sharding.
        return not equation.params["axes"]
    if equation.primitive is not lax.broadcast_in_dim_p:
        return False
    (operand,) = equation.invars
    added = type_of(equation.outvars[0]).ndim - type_of(operand).ndim
    axes = equation.params["broadcast_dimensions"]
    return all(size == 1 or axes[axis] == axis + added for axis, size in enumerate(type_of(operand).shape))


def _with_rule(equation: JaxprEqn, operands: Arrays) -> Arrays:
    """A call with a `custom_jvp` or a `custom_vjp`, as one of scalars with the same rule."""
    inputs = [Var(type_of(atom)) for atom in equation.invars]
    whole = function_of(inputs, [equation.replace(invars=[*inputs])], equation.outvars)
    types = [type_of(variable) for variable in inputs]
    moving = [n for n, atom in enumerate(equation.invars) if is_float(type_of(atom)) and not isinstance(atom, Literal)]
    floats = [number for number, result in enumerate(equation.outvars) if is_float(type_of(result))]

    def primal(*arguments: jax.Array) -> Arrays:
        return evaluate(equation.params["call_jaxpr"], arguments, keeps_rules=True)

    def of_moving(arguments: Arrays, *new: jax.Array) -> Arrays:
        replaced = dict(zip(moving, new, strict=True))
        return whole(*(replaced.get(number, x) for number, x in enumerate(arguments)))

    def picked[T](values: Sequence[T], numbers: Sequence[int]) -> list[T]:
        return [values[number] for number in numbers]

    def with_tangents(arguments: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        results, moved = jax.jvp(functools.partial(of_moving, arguments), picked(arguments, moving), list(tangents))
        return results, picked(moved, floats)

    def gradients(arguments: Arrays, cotangents: Arrays) -> Arrays:
        _, pull_back = jax.vjp(lambda *new: picked(of_moving(arguments, *new), floats), *picked(arguments, moving))
        return pull_back(list(cotangents))

    def differentiated(*arguments: jax.Array) -> tuple[Arrays, Arrays]:
        """A `custom_vjp`'s own forward function gives the results."""
        rule = jax.make_jaxpr(lambda given: jax.vjp(functools.partial(of_moving, given), *picked(given, moving))[0])
        return evaluate(rule(types), arguments, keeps_rules=True), arguments

    def forward_rule(arguments: Arrays, tangents: Arrays) -> tuple[Arrays, list[jax.Array | np.ndarray]]:
        rule = jax.make_jaxpr(with_tangents)(types, [t.to_tangent_aval() for t in picked(types, moving)])
        flat = evaluate(rule, [*arguments, *picked(tangents, moving)], keeps_rules=True)
        results = flat[: len(equation.outvars)]
        moved = dict(zip(floats, flat[len(results) :], strict=True))
        return results, [moved.get(number, np.zeros((), jax.dtypes.float0)) for number in range(len(results))]

    def reverse_rule(arguments: Arrays, cotangents: Arrays) -> tuple[jax.Array | None, ...]:
        rule = jax.make_jaxpr(gradients)(types, [type_of(y).to_ct_aval() for y in picked(equation.outvars, floats)])
        for number, gradient in zip(moving, rule.outvars, strict=True):
            is_zero = isinstance(gradient, Literal) and not np.any(gradient.val)
            if size(inputs[number]) < size(equation.outvars[0]) and not is_zero:
                raise Unsupported(f"a gradient of a broadcast argument, for {where(equation)}")
        flat = evaluate(rule, [*arguments, *picked(cotangents, floats)], keeps_rules=True)
        return tuple(map(dict(zip(moving, flat, strict=True)).get, range(len(arguments))))

    if equation.primitive.name == "custom_jvp_call":
        with_forward_rule: jax.custom_jvp = jax.custom_jvp(primal)
        with_forward_rule.defjvp(forward_rule)
        return with_forward_rule(*operands)
    with_reverse_rule = jax.custom_vjp(primal)
    with_reverse_rule.defvjp(differentiated, reverse_rule)
    return with_reverse_rule(*operands)
