"""Carries Flax NNX's variables into a trace and out again.

Batch statistics and dropout counts change in place, and Flax allows that only in the trace that made the variable. So
the function gets copies, whose new values then go back to the originals.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax


class Variables:
    """Those of one call. A tree that has none passes untouched, and a variable that is shared stays shared."""

    def __init__(self) -> None:
        self._nnx: Any = sys.modules.get("flax.nnx")
        self._pairs: list[tuple[Any, Any]] = []

    def inward(self, arguments: Any) -> Any:
        def copy(original: Any) -> Any:
            self._pairs.append((original, _copy(original)))
            return self._pairs[-1][1]

        return self._mapped(copy, arguments)

    def outward(self, results: Any) -> Any:
        originals = {id(copy): original for original, copy in self._pairs}
        for original, copy in self._pairs:
            if copy.get_raw_value() is not original.get_raw_value():
                original.set_raw_value(copy.get_raw_value())
        return self._mapped(lambda inner: originals[id(inner)] if id(inner) in originals else _copy(inner), results)

    def _mapped(self, function: Callable[[Any], Any], tree: Any) -> Any:
        nnx, new = self._nnx, {}

        def visit(tree: Any) -> Any:
            structure: Any
            leaves, structure = jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, nnx.Variable))
            found = {id(leaf): leaf for leaf in leaves if isinstance(leaf, nnx.Variable | nnx.Pytree)}
            for key, leaf in found.items():
                if key not in new:
                    new[key] = function(leaf) if isinstance(leaf, nnx.Variable) else rebuilt(leaf)
            return structure.unflatten([new.get(id(leaf), leaf) for leaf in leaves]) if found else tree

        def rebuilt(module: Any) -> Any:
            """JAX sees a module as a leaf if its class has `pytree=False`."""
            graph, state = nnx.split(module, graph=True)
            return nnx.merge(graph, visit(state))

        return visit(tree) if nnx else tree


def _copy(variable: Any) -> Any:
    """It belongs to the current trace, and holds the very same value. `Variable.copy` would copy a ref's contents."""
    value = variable.get_raw_value()
    return jax.tree.map(lambda x: x, variable, is_leaf=lambda node: node is value)
