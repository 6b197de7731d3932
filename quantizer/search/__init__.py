"""Finds the layers that cause most of the error, and gives them more bits."""
