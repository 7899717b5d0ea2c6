"""Finds AITER's code objects, and decides which of them to trust."""
