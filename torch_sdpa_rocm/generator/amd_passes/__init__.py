"""Rewrites of the compiler's output for AMD chips."""
