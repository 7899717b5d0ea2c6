"""Ties to other libraries. Each does nothing until its `register` or `enable` is called."""

from . import dtensor, pytorch, transformers, vllm

__all__ = ["dtensor", "pytorch", "transformers", "vllm"]
