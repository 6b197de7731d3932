"""Calibration data: its calls, those that are kept or held back, and those derived from them."""
