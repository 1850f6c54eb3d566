"""Turns a piece of a user's JAX code into code for a kernel.

`translate.py` rewrites a jaxpr as a `Program` (`program.py`): a hashable list of operations from a small set. Its
arithmetic is single PTX instructions, from which `table.py` builds each of JAX's elementwise primitives, with the help
of `functions.py`. Its other operations only move elements, or reduce them. What the table lacks, the kernels lack.

Once an op has decided which thread holds which element, it builds a second program, of scalars, and `ptx.py` puts that
into its kernel.
"""
