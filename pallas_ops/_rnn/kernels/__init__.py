"""The engine: kernels that run any `Cell` over whole sequences.

Read `../tiling.py` and `ownership.py` first, for which thread owns what, and then `forward.py` and `backward.py`.
Each of those is a loop over time, built from the parts beside it:

    forward_product.py, backward_product.py   the product with the recurrent weights, across a team
    projection.py                             the product with the input's weights, where a kernel does that too
    tensor_cores.py, fragments.py             those products' operands and sums, and the weights on chip
    scaling.py                                how float32 fits in float16 operands
    exchange.py, launch.py                    how a team's blocks reach each other, and how they start
    streams.py, steps.py                      a thread's reads and writes in each step, and the loop itself

`weight_gradients.py` is a third kernel, which shares none of these. `passes.py` is the way in: it puts XLA's
products around the three.
"""
