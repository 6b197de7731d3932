"""Quantization-aware training: a module that rounds where its program will."""
