"""Split-KV attention for a few query rows, over contiguous or paged caches."""
