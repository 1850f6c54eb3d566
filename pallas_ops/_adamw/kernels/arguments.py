"""Chooses among a kernel's arrays at run time, in one instruction however many there are.

A kernel's arguments lie side by side in constant memory, 8 bytes for each address, so they are already a table. Mosaic
GPU passes the arrays that a kernel uses in the order of first use, which `simt.launch` makes that of its inputs, its
new outputs and then its updated ones. That order is not a documented interface. The tests check all of it in the
compiled PTX, and the kernel traps if the last address is not where it should be.
"""

from collections.abc import Sequence

import jax.numpy as jnp

from pallas_ops._core import simt

_ADDRESS_BYTES = 8


def choose(
    kernel: str, arguments: Sequence[simt.Pointer], columns: Sequence[Sequence[simt.Pointer]], slot: simt.Int
) -> list[simt.Pointer]:
    """`column[slot]` for each column.

    Args:
      kernel: The name given to `simt.launch`.
      arguments: Every pointer that the kernel's body received, in the order above.
      columns: Runs of consecutive `arguments`, each of one dtype.
      slot: An int32.
    """
    positions = {id(pointer): position for position, pointer in enumerate(arguments)}
    starts = tuple(positions[id(column[0])] for column in columns)
    words = [word for pointer in arguments for word in pointer.words]
    # The code's operands are the two words of each chosen address, then `slot`, and then every argument's words.
    result_count = 2 * len(columns)
    slot_operand = f"${result_count}"
    word_operands = [f"${result_count + 1 + i}" for i in range(len(words))]
    last_low_word = word_operands[-2]
    lines = [
        f"/* arguments: {' '.join(word_operands)} */",  # for the tests
        ".reg .b64 base, entry, address; .reg .b32 low, high; .reg .pred moved;",
        f"mov.u64 base, {kernel}_mosaic_gpu_kernel_param_0;",
        # Traps unless the last argument is where it should be.
        f"ld.param.u64 address, [base + {_ADDRESS_BYTES * (len(arguments) - 1)}]; mov.b64 {{low, high}}, address;",
        f"setp.ne.b32 moved, low, {last_low_word}; @moved trap;",
        f"mad.wide.s32 entry, {slot_operand}, {_ADDRESS_BYTES}, base;",
    ]
    for i, start in enumerate(starts):
        lines.append(f"ld.param.u64 address, [entry + {_ADDRESS_BYTES * start}];")
        lines.append(f"mov.b64 {{${2 * i}, ${2 * i + 1}}}, address;")
    # Having every address as an operand is what keeps the compiler from dropping it from the arguments.
    chosen = simt.emit("choose_arguments", " ".join(lines), [jnp.int32] * result_count, slot, *words, starts=starts)
    return [
        simt.Pointer((chosen[2 * i], chosen[2 * i + 1]), column[0].dtype, column[0].space)
        for i, column in enumerate(columns)
    ]
