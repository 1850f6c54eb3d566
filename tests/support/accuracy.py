"""The accuracy that the package promises, and how it is measured."""

import jax
import numpy as np

BOUNDS = {"float32": 2e-3, "float16": 4e-3, "bfloat16": 2e-2}
EXACT_FLOAT32 = 2e-5  # without TF32-grade products
ELEMENT_BOUNDS = 5  # No element may be off by more than this many bounds of its array's largest.
DTYPES = tuple(BOUNDS)


def relative_error(got, want):
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    assert got.shape == want.shape
    difference = np.linalg.norm(got - want)
    return difference and difference / max(np.linalg.norm(want), np.finfo(np.float64).tiny)


def largest_error(got, want):
    """The worst element's error, as a share of the largest element."""
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    difference = np.abs(got - want).max(initial=0)
    return difference and difference / max(np.abs(want).max(), np.finfo(np.float64).tiny)


def assert_close(got, want, bound):
    """Checks ‖got − want‖ / ‖want‖, and every single element, for each leaf of two pytrees. NaN never passes."""
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        name, error, worst = jax.tree_util.keystr(path), relative_error(a, b), largest_error(a, b)
        assert error <= bound, f"{name}: relative error {error:.3g} exceeds {bound}"
        assert worst <= ELEMENT_BOUNDS * bound, f"{name}: an element is off by {worst:.3g} of the largest"


def assert_same_bits(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert a.dtype == b.dtype and a.shape == b.shape and np.asarray(a).tobytes() == np.asarray(b).tobytes()
