"""The maths that blocks share. The names here are public, for the authors of plugins."""

from .numerics import full_precision, l2_normalize, narrow_like, signed_sqrt, widen
from .sets import as_set, masked_mean, mean_weights

__all__ = [
    "as_set",
    "full_precision",
    "l2_normalize",
    "masked_mean",
    "mean_weights",
    "narrow_like",
    "signed_sqrt",
    "widen",
]
