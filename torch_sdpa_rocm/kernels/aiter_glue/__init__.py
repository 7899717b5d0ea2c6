"""The kernels that run before and after AITER's."""
