"""Runs graphs: the executor and its kernels."""
