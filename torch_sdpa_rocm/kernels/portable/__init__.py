"""The Triton kernels that serve every call on every chip."""
