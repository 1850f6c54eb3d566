"""Splits a product with joined arrays, `concatenate([x, h]) @ W`, into `x @ W[:n] + h @ W[n:]`.

Then the part that no carry feeds can leave the loop.
"""

import dataclasses
import functools
import itertools
import operator
from typing import NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from pallas_ops._core import meshes
from pallas_ops._core.steps.translate import Atom, type_of
from pallas_ops._scan.apart.body import Body, Flattener

_MOST_PIECES = 4  # More are the elements of a lane's own small array.


def unjoined(body: Body) -> Body:
    flattener = Flattener()
    for equation in body.equations:
        if product := _JoinedProduct.of(body, equation):
            flattener.add_in_place_of(equation, product.in_pieces, [product.matrix, *product.join.invars])
        else:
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


class _JoinedProduct(NamedTuple):
    """A product that sums along the axis on which one operand was joined. The other does not change."""

    product: JaxprEqn
    join: JaxprEqn
    side: int  # of the joined operand: 0 for the left

    @classmethod
    def of(cls, body: Body, equation: JaxprEqn) -> "_JoinedProduct | None":
        if equation.primitive is not lax.dot_general_p:
            return None
        is_fixed = list(map(body.is_fixed, equation.invars))
        if is_fixed.count(True) != 1:
            return None
        side = is_fixed.index(False)
        join = _joining(body, equation.invars[side])
        summed, _ = equation.params["dimension_numbers"]
        if not join or len(join.invars) > _MOST_PIECES or tuple(summed[side]) != (join.params["dimension"],):
            return None
        found = cls(equation, join, side)
        # JAX cannot slice an axis that is explicitly sharded.
        return None if meshes.entries(type_of(found.matrix))[found.matrix_axis] else found

    @property
    def matrix(self) -> Atom:
        return self.product.invars[1 - self.side]

    @property
    def matrix_axis(self) -> int:
        """The one that is summed."""
        summed, _ = self.product.params["dimension_numbers"]
        return summed[1 - self.side][0]

    def in_pieces(self, matrix: jax.Array, *pieces: jax.Array) -> jax.Array:
        dtype = type_of(self.product.invars[self.side]).dtype
        edges = itertools.accumulate((piece.shape[self.join.params["dimension"]] for piece in pieces), initial=0)
        terms = []
        for piece, (start, stop) in zip(pieces, itertools.pairwise(edges), strict=True):
            rows = lax.slice_in_dim(matrix, start, stop, axis=self.matrix_axis)
            operands = [piece.astype(dtype), rows] if self.side == 0 else [rows, piece.astype(dtype)]
            terms.append(lax.dot_general_p.bind(*operands, **self.product.params))
        return functools.reduce(operator.add, terms)
