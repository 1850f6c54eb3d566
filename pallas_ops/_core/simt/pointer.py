"""Typed addresses in global or shared memory."""

import dataclasses
import itertools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref

from pallas_ops._core import compat
from pallas_ops._core.simt.indexing import times
from pallas_ops._core.simt.ptx import as_scalar, emit, scalar_types
from pallas_ops._core.simt.scalars import Int

Space = Literal["input", "global", "shared"]  # An input is global memory that nothing writes during the kernel.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pointer:
    """An address and the dtype stored there. Offsets count elements, and global addresses have 64 bits.

    It is a pytree, so loops can carry it. Advance a carried pointer with `at`, since `offset` is static.
    """

    words: tuple[jax.Array, ...]  # int32: the low and high halves of a global address, or a shared address
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    space: Space = dataclasses.field(metadata={"static": True})
    offset: int = dataclasses.field(default=0, metadata={"static": True})  # bytes, an immediate of the access

    def __add__(self, index: Int) -> "Pointer":
        """Moves by `index` elements. A Python int costs no instruction."""
        if not isinstance(index, int | np.integer):
            return self.at(index)
        offset = self.offset + int(index) * self.dtype.itemsize
        return dataclasses.replace(self, offset=offset) if abs(offset) < 2**31 else self.at(1, int(index))

    def at(self, index: Int, stride: int = 1) -> "Pointer":
        """Moves by `index * stride` elements. `index` is an int32; the product may be larger."""
        size = stride * self.dtype.itemsize
        if self.space == "shared":
            return dataclasses.replace(self, words=(lax.add(self.words[0], times(index, size)),))
        if abs(size) < 2**31:
            move = f"mad.wide.s32 a, $4, {size}, a;"
        else:
            move = f".reg .b64 i; cvt.s64.s32 i, $4; mad.lo.s64 a, i, {size}, a;"
        code = f".reg .b64 a; mov.b64 a, {{$2, $3}}; {move} mov.b64 {{$0, $1}}, a;"
        words = emit("advance", code, [jnp.int32] * 2, *self.words, index, pure=True, size=size)
        return dataclasses.replace(self, words=tuple(words))

    def view(self, dtype: DTypeLike) -> "Pointer":
        """The same address, holding another dtype."""
        return dataclasses.replace(self, dtype=jnp.dtype(dtype))

    def carve(self, sizes: dict[str, int]) -> dict[str, "Pointer"]:
        """Consecutive buffers of the given numbers of elements."""
        starts = itertools.accumulate(sizes.values(), initial=0)
        return {name: self + start for name, start in zip(sizes, starts, strict=False)}

    def operand(self, first: int) -> tuple[str, str]:
        """PTX that prepares the address from the operands that start at number `first`, and the address itself."""
        if self.space == "shared":
            return "", f"[${first} + {self.offset}]"
        return f".reg .b64 a; mov.b64 a, {{${first}, ${first + 1}}};", f"[a + {self.offset}]"


@dataclasses.dataclass(frozen=True)
class AddressOf:
    """The `inline_mgpu` function that turns a ref into the words of its address."""

    space: Space

    def __call__(self, _context: mgpu.LaunchContext, ref: ir.Value) -> list[mgpu.FragmentedArray]:
        i32, i64 = map(ir.IntegerType.get_signless, (32, 64))
        if self.space == "shared":
            words = [llvm.ptrtoint(i32, utils.memref_ptr(ref))]
        else:
            address = arith.index_castui(i64, memref.extract_aligned_pointer_as_index(ref))
            words = [arith.trunci(i32, address), arith.trunci(i32, arith.shrui(address, utils.c(32, i64)))]
        return [as_scalar(word, jnp.int32) for word in words]


def pointer_to(ref: jax.Ref, space: Space) -> Pointer:
    inline = plgpu.inline_mgpu(
        arg_types=[compat.ref_type(write=space != "input")],
        return_type=scalar_types([jnp.int32] * (1 if space == "shared" else 2)),
    )
    return Pointer(tuple(inline(AddressOf(space))(ref)), jnp.dtype(ref.dtype), space)
