"""Runs operators as machine code, which LLVM compiles from kernels that are written in Python.

No library serves instead. Each writes all its sums to memory before rescaling can start, and
`torch._int_mm` needs PyTorch and saturates at 16 bits under AVX2. Numba's loops do not reach the
vector instructions for products, and llvmlite offers those without Numba's start-up and disk cache.
"""
