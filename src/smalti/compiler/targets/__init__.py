"""What each chip can do, as data."""

from smalti.compiler.targets.chips import CHIPS, Chip, get_target
from smalti.compiler.targets.tensor_cores import Tiling

__all__ = ["CHIPS", "Chip", "Tiling", "get_target"]
