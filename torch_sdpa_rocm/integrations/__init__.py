"""Ties to other libraries. Each module imports its library only when `register` is called."""

from . import dtensor, transformers

__all__ = ["dtensor", "transformers"]
