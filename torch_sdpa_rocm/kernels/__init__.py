"""Triton sources of the generated kernels. Only `arguments` and `padding` import without Triton."""
