"""TileLang's module paths and host helpers, under `smalti` and, once `install` has run, under `tilelang` too."""

from smalti.compat.modules import install

__all__ = ["install"]
