"""Property tests for blocks. They need the `testing` extra."""

from .runner import check_block, parametrize_with_checks
from .strategies import maps, masks, sets

__all__ = ["check_block", "maps", "masks", "parametrize_with_checks", "sets"]
