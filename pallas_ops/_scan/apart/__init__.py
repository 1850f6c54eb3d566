"""Takes a scan's step apart by what depends on what. This is a rewrite of JAX programs, and needs no kernel.

`body.py` flattens the step, `split.py` finds its loops, and `stages.py` runs them with all other work done for every
step at once. `obstacles.py` says when that cannot be done, and `economy.py` when it would cost more than it saves.
"""
