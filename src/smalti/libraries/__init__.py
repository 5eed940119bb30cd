"""Vendor libraries, found and loaded on first use.

nvrtc = smalti.libraries.load("nvrtc")
nvrtc.path, nvrtc.version, nvrtc.address("nvrtcVersion"), nvrtc.nvrtcGetErrorString
"""

from smalti.libraries.catalogue import CATALOGUE
from smalti.libraries.loader import Library, LibraryNotFound, SymbolNotFound, load
from smalti.libraries.nvtx import nvtx_enabled, nvtx_range

__all__ = ["CATALOGUE", "Library", "LibraryNotFound", "SymbolNotFound", "load", "nvtx_enabled", "nvtx_range"]
