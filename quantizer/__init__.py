"""From float IR to integer IR: calibration, the choice of scales, and integer forms."""

from quantizer.convert import Quantized, Quantizer, rehearse
from quantizer.grids import Grid
from quantizer.precision import CalibrationError, Precision
from quantizer.report import ErrorReport, LayerError, layer_errors, output_sqnr

__all__ = [
    "CalibrationError",
    "ErrorReport",
    "Grid",
    "LayerError",
    "Precision",
    "Quantized",
    "Quantizer",
    "layer_errors",
    "output_sqnr",
    "rehearse",
]
