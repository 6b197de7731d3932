"""From float IR to integer IR: calibration, the choice of scales, and integer forms."""

from quantizer.calibration.statistics import Statistics
from quantizer.forms import control  # noqa: F401  (registers its forms)
from quantizer.grids import Grid
from quantizer.planning.plan import Plan
from quantizer.planning.widening import Widen, Widened
from quantizer.policy import AdderShifts, Costs, Policy
from quantizer.precision import CalibrationError, Precision, precision_of
from quantizer.quantizer import Quantized, Quantizer, build
from quantizer.recipe import Recipe
from quantizer.simplifying import simplify_for_integers
from quantizer.weights.reuse import RoundedWeights

__all__ = [
    "AdderShifts",
    "CalibrationError",
    "Costs",
    "Grid",
    "Plan",
    "Policy",
    "Precision",
    "Quantized",
    "Quantizer",
    "Recipe",
    "RoundedWeights",
    "Statistics",
    "Widen",
    "Widened",
    "build",
    "precision_of",
    "simplify_for_integers",
]
