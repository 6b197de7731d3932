"""The integer forms, by class of operator. Importing this registers them."""

from quantizer.forms import arithmetic, movement, normalization, products  # noqa: F401
