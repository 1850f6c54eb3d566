"""Puts all that a thread does into a Pallas kernel, as one `plgpu.inline_mgpu` call."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref

from pallas_ops._core import compat
from pallas_ops._core.simt import mlir_text, trace
from pallas_ops._core.simt.code import INT, Region
from pallas_ops._core.simt.pointer import Pointer, Space


class Buffer(NamedTuple):
    ref: jax.Ref
    space: Space

    @property
    def address_words(self) -> int:
        return 1 if self.space == "shared" else 2


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """The function that `inline_mgpu` calls."""

    code: Region  # Its arguments are the indices, and then the words of each address.
    spaces: Sequence[Space]

    def __call__(
        self, _context: mgpu.LaunchContext, indices: Sequence[mgpu.FragmentedArray], refs: Sequence[ir.Value]
    ) -> None:
        operands = [index.registers.item() for index in indices]
        for ref, space in zip(refs, self.spaces, strict=True):
            operands += _address(ref, space)
        # The text is of a whole function. Its statements move into the kernel, with these operands for its arguments.
        module = ir.Module.parse(mlir_text.function_of(self.code))
        (function,) = module.body.operations
        (block,) = function.regions[0].blocks
        for argument, operand in zip(block.arguments, operands, strict=True):
            argument.replace_all_uses_with(operand)
        *statements, _return = block.operations
        kernel = ir.InsertionPoint.current
        for statement in statements:
            kernel.insert(statement.detach_from_parent())


def _address(ref: ir.Value, space: Space) -> list[ir.Value]:
    i32, i64 = map(ir.IntegerType.get_signless, (32, 64))
    if space == "shared":
        return [llvm.ptrtoint(i32, utils.memref_ptr(ref))]
    address = arith.index_castui(i64, memref.extract_aligned_pointer_as_index(ref))
    return [arith.trunci(i32, address), arith.trunci(i32, arith.shrui(address, utils.c(32, i64)))]


def thread_index() -> jax.Array:
    """Inside a kernel, the thread's number in its block. To Pallas, a whole warpgroup is one thread."""

    @plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct((), jnp.int32, plgpu.Layout.WG_SPLAT))
    def read(_context: mgpu.LaunchContext) -> mgpu.FragmentedArray:
        index = llvm.inline_asm(ir.IntegerType.get_signless(32), [], "mov.u32 $0, %tid.x;", "=r")
        return mgpu.FragmentedArray.splat(index, (), is_signed=True)

    return read()


def inline(
    function: Callable[[list[jax.Array], list[Pointer]], None], indices: list[jax.Array], buffers: Sequence[Buffer]
) -> None:
    """Inside a kernel, runs `function(indices, pointers)` in every thread, with a pointer to each buffer."""

    def on_words(*words: jax.Array) -> None:
        rest = iter(words[len(indices) :])
        pointers = [
            Pointer(tuple(itertools.islice(rest, buffer.address_words)), jnp.dtype(buffer.ref.dtype), buffer.space)
            for buffer in buffers
        ]
        function(list(words[: len(indices)]), pointers)

    word_count = len(indices) + sum(buffer.address_words for buffer in buffers)
    body = Body(trace.record(on_words, [INT] * word_count), [buffer.space for buffer in buffers])
    index_types = [plgpu.Layout.WG_SPLAT] * len(indices)
    ref_types = [compat.ref_type(write=buffer.space != "input") for buffer in buffers]
    plgpu.inline_mgpu(arg_types=[index_types, ref_types])(body)(indices, [buffer.ref for buffer in buffers])
