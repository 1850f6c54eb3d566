"""Splits a product with joined arrays, `concatenate([x, h]) @ W`, into `x @ W[:n] + h @ W[n:]`.

Then the part that no carry feeds can leave the loop.
"""

import dataclasses
import functools
import itertools
import operator

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from pallas_ops._core import meshes
from pallas_ops._core.steps.translate import Atom, type_of
from pallas_ops._scan.apart.body import Body, Flattener, variables

_MOST_PIECES = 4  # More are the elements of a lane's own small array.


def unjoined(body: Body) -> Body:
    changing = {*body.carry, *body.xs}
    flattener = Flattener()
    for equation in body.equations:
        is_split = False
        if not changing.isdisjoint(variables(equation.invars)):
            is_split = equation.primitive is lax.dot_general_p and _add_pieces(flattener, body, equation, changing)
            changing.update(equation.outvars)
        if not is_split:
            flattener.equations.append(equation)
    return dataclasses.replace(body, equations=flattener.equations)


def _maker(body: Body, atom: Atom) -> JaxprEqn | None:
    return body.equations[body.makers[atom]] if isinstance(atom, Var) and atom in body.makers else None


def _joining(body: Body, atom: Atom) -> JaxprEqn | None:
    """The concatenation that gives an array, perhaps through one cast."""
    maker = _maker(body, atom)
    if maker and maker.primitive is lax.convert_element_type_p:
        maker = _maker(body, maker.invars[0])
    return maker if maker and maker.primitive is lax.concatenate_p else None


def _add_pieces(flattener: Flattener, body: Body, product: JaxprEqn, changing: set[Var]) -> bool:
    """Adds equations with the product's result, if it is of joined arrays and a matrix that does not change."""
    side = 1 if changing.isdisjoint(variables(product.invars[:1])) else 0
    joined, matrix = product.invars[side], product.invars[1 - side]
    summed, _ = product.params["dimension_numbers"]
    join = _joining(body, joined)
    if not join or len(join.invars) > _MOST_PIECES or not changing.isdisjoint(variables([matrix])):
        return False
    axis = join.params["dimension"]
    # JAX cannot slice an axis that is explicitly sharded.
    if tuple(summed[side]) != (axis,) or meshes.entries(type_of(matrix))[summed[1 - side][0]]:
        return False

    def in_pieces(matrix: jax.Array, *pieces: jax.Array) -> jax.Array:
        edges = itertools.accumulate((piece.shape[axis] for piece in pieces), initial=0)
        terms = []
        for piece, (start, stop) in zip(pieces, itertools.pairwise(edges), strict=True):
            rows = lax.slice_in_dim(matrix, start, stop, axis=summed[1 - side][0])
            operands = [piece.astype(type_of(joined).dtype), rows]
            terms.append(lax.dot_general_p.bind(*(operands[::-1] if side else operands), **product.params))
        return functools.reduce(operator.add, terms)

    flattener.add_in_place_of(product, in_pieces, [matrix, *join.invars])
    return True
