"""What each tensor held on the calibration data, and the ranges that follow from it."""
