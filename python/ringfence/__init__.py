"""Verified collective communication."""

from ringfence._native import __version__

__all__ = ["__version__"]
