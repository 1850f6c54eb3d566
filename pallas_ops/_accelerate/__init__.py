"""Puts our ops in the place of lax's, in a function that is not ours to edit.

`trace.py` finds each equation, at any depth. `rewrites.py` is the table of the primitives that we replace, and each of
those has a file of its own.
"""
