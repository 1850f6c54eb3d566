"""What the instruction in `pallas_ops._adamw.kernels.arguments` does."""

import numpy as np

from tests.support.interpreter.instructions import instruction
from tests.support.interpreter.memory import KernelError


@instruction
def choose_arguments(block, slot, *words, starts):
    arrays = {int(high) for high in words[1::2]}
    if len(arrays) != len({id(array) for array in block.arrays}):
        raise KernelError("an argument that is not listed may be dropped, which moves those after it")
    addresses = np.array(words, np.int32).reshape(-1, 2)
    return [addresses[start + block.each(slot), half] for start in starts for half in (0, 1)]
