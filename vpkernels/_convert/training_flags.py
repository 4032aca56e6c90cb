"""Pickles of format 1 name Flag by this module."""

from .noise.flags import Flag

__all__ = ["Flag"]
