"""Turns a layer's float weights into integers."""
