"""Runs operators as machine code, which LLVM compiles from kernels that are written in Python."""
