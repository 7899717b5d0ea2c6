"""From a kernel spec to a code object. Only `compiler` needs Triton, and it runs in a child."""
