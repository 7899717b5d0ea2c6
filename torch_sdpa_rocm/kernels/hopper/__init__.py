"""Kernels for NVIDIA's Hopper, in Gluon."""
