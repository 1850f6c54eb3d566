"""Loops that multiply one value, the *operand*, by matrices that do not change, and otherwise work on each unit apart.

They run on the recurrent engine of `_rnn`. `units.py` finds what the step does to one unit of one sequence, and
`scalars.py` makes a JAX function of that. `step.py` adds its derivative, and `saving.py` chooses what the forward pass
keeps for it. `op.py` ties those to the kernels, and `kind.py` brings the user's arrays there, by their `indices.py`.
"""
