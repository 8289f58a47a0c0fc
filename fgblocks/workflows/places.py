"""Place recognition: NetVLAD's weakly supervised loss, hard-negative mining and recall.

Positions are (n, 2) coordinates in metres, such as UTM easting and northing.
"""

from ..tasks.mining import HardNegativeMiner, ranking_loss
from ..tasks.recall import recall_at

__all__ = ["HardNegativeMiner", "ranking_loss", "recall_at"]
