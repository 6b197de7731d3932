"""Particular computations that are recognized for a cheaper or more exact integer form."""
