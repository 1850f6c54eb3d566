"""Loops that work on each *lane* apart: elementwise recurrences, and dynamic programs along a row.

A lane has small arrays of its own, which the step may slice, shift, reduce and multiply. If they are long, several
threads share the lane, and each holds a run of positions along one axis, the *row*.

`step.py` traces the step and its derivative, `axes.py` finds the lanes and the row, `threads.py` writes the scalar
program of one thread, `plan.py` shares lanes out among blocks, and `op.py` ties those to the kernels.
"""
