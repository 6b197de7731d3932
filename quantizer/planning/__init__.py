"""Chooses each tensor's width, scale and zero point."""
