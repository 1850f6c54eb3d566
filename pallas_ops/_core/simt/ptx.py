"""Puts one piece of PTX into a Pallas kernel."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_ops._core.simt.scalars import Scalar

_CONSTRAINTS: dict[type, str] = {np.float32: "f", np.int32: "r", np.uint32: "r", np.bool_: "b"}
_PYTHON_TYPES: dict[type, type] = {bool: np.bool_, int: np.int32, float: np.float32}


@dataclasses.dataclass(frozen=True)
class Instruction:
    """The function that `inline_mgpu` calls. `name` and `options` say what `code` does, for the tests' interpreter."""

    name: str
    options: tuple[tuple[str, Hashable], ...]
    code: str
    results: tuple[np.dtype, ...]
    operands: tuple[np.dtype, ...]
    pure: bool
    together: bool

    def __call__(self, _context: mgpu.LaunchContext, *operands: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
        registers = [operand.registers.item() for operand in operands]
        type_of = {dtype: utils.dtype_to_ir_type(dtype) for dtype in set(self.results)}  # which is slow
        types = [type_of[dtype] for dtype in self.results]
        # Without "&", LLVM may give a result the register of an operand that a later line of `code` still reads.
        constraints = [f"=&{_CONSTRAINTS[dtype.type]}" for dtype in self.results]
        constraints += [_CONSTRAINTS[dtype.type] for dtype in self.operands]
        if not self.pure:
            constraints.append("~{memory}")
        if len(types) > 1:
            result_type: ir.Type = llvm.StructType.get_literal(types)
        else:
            result_type = types[0] if types else ir.Type.parse("!llvm.void")
        result = llvm.inline_asm(
            result_type,
            registers,
            self.code,
            ",".join(constraints),
            has_side_effects=not self.pure,
            convergent=self.together,
        )
        if not isinstance(result, ir.Value):
            return []
        values = [llvm.extractvalue(t, result, [i]) if len(types) > 1 else result for i, t in enumerate(types)]
        return [as_scalar(value, dtype) for value, dtype in zip(values, self.results, strict=True)]


_is_signed = functools.cache(utils.is_signed)


def as_scalar(register: ir.Value, dtype: np.dtype | type) -> mgpu.FragmentedArray:
    return mgpu.FragmentedArray.splat(register, (), is_signed=_is_signed(dtype))


def scalar_types(dtypes: Sequence[DTypeLike]) -> list[plgpu.ShapeDtypeStruct]:
    return [plgpu.ShapeDtypeStruct((), jnp.dtype(dtype), plgpu.Layout.WG_SPLAT) for dtype in dtypes]


@functools.lru_cache(maxsize=1024)
def _inline(operands: int, results: tuple[np.dtype, ...]) -> Callable[[Instruction], Callable[..., list[jax.Array]]]:
    """A kernel has thousands of instructions, and few signatures."""
    return plgpu.inline_mgpu(arg_types=[plgpu.Layout.WG_SPLAT] * operands, return_type=scalar_types(results))


def emit(
    name: str,
    code: str,
    results: Sequence[DTypeLike],
    *operands: Scalar,
    pure: bool = False,
    together: bool = False,
    **options: Hashable,
) -> list[jax.Array]:
    """Emits `code`, in which `$0`, `$1`, ... are the results and then the operands.

    Args:
      name: The name under which the interpreter knows this instruction.
      code: The PTX.
      results: The dtype of each result.
      *operands: 32-bit or boolean scalars.
      pure: Whether the results depend on this thread's operands alone, so that the compiler may move or drop it.
      together: Whether several threads must run it at once, so that the compiler may not copy it into two branches.
      **options: Hashable settings that the interpreter needs.
    """
    typed = [_PYTHON_TYPES[type(x)](x) if type(x) in _PYTHON_TYPES else x for x in operands]
    result_dtypes = tuple(map(jnp.dtype, results))
    operand_dtypes = tuple(jax.typeof(x).dtype for x in typed)
    instruction = Instruction(name, (*options.items(),), f"{{ {code} }}", result_dtypes, operand_dtypes, pure, together)
    return _inline(len(typed), result_dtypes)(instruction)(*typed)


def vector(first: int, count: int) -> str:
    """The PTX vector of `count` operands from number `first`."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def words_operand(first: int, count: int) -> tuple[str, str]:
    """The type and the operand of an access to 1, 2 or 4 words."""
    return (f"v{count}.b32", vector(first, count)) if count > 1 else ("b32", f"${first}")
