"""Convolutions and matrix products.

A layer works on a tile of a few pixels at a time. It finds their inputs (`windows`), sums their
products with the packed weights (`weights`) in a kernel (`kernels`), and then runs the operators
that were fused with it on those sums (`tiles`). Only the kernels have assembly (`helium`, `dsp`).
"""
