"""Place-recognition heads for fgblocks: spec names, and these modules for use on their own."""

from .boq import BoQPool
from .convap import ConvAPPool
from .cosplace import CosPlacePool
from .mixvpr import MixVPRPool
from .salad import SALADPool

__all__ = ["BoQPool", "ConvAPPool", "CosPlacePool", "MixVPRPool", "SALADPool"]
