"""Builds generated C for a Cortex-M and runs it on QEMU, for the tester and the benchmarks."""
