"""What each chip can do, as data."""

from smalti.targets.chips import CHIPS, Chip, get_target
from smalti.targets.tensor_cores import Tiling

__all__ = ["CHIPS", "Chip", "Tiling", "get_target"]
