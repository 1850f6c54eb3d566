"""The types of a kernel's values. Each is one register in each thread, or a number that is known at trace time."""

import jax
import numpy as np

type Float = jax.Array | float | np.float32
type Int = jax.Array | int  # int32
type Bool = jax.Array | bool
type Word = jax.Array  # a uint32 of raw bits, such as two 16-bit floats
type Scalar = jax.Array | float | np.generic  # any of those
