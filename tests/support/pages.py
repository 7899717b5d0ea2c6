"""Spreads dense keys and values over shuffled pages, and holds a paged call to the dense one."""

import torch

from torch_sdpa_rocm import paged_attention
from torch_sdpa_rocm.testing._accuracy import fill_padding, inaccuracy

from .checks import NAN, with_tensors

JUNK_IDS = (-1, 2**31 - 1, -(2**31), 10**6)


def visible_keys(queries, keys, key_lengths, query_lengths=None, window_left=None, **_):
    """[B, Sk]: whether any live row sees the key."""
    rows = torch.arange(queries)[:, None]
    live = torch.full_like(key_lengths, queries) if query_lengths is None else query_lengths
    behind = rows + (key_lengths - live)[:, None, None] - torch.arange(keys)
    in_window = (behind >= 0) & (behind <= (keys if window_left is None else window_left))
    return (in_window & (rows < live[:, None, None])).any(1)


def paginate(key, value, lengths, page_size, dtype=None, is_kept=None):
    """Unused slots and pages hold NaN, and unused entries of the table hold junk."""
    batch, _, keys, _ = key.shape
    most = -(-keys // page_size)
    table = torch.randperm(batch * most + 3)[: batch * most].view(batch, most)
    if is_kept is None:
        is_kept = torch.arange(keys) < lengths[:, None]
    sequences, places = is_kept.nonzero().unbind(1)
    caches = []
    for dense in (key, value):
        cache = dense.new_full((batch * most + 3, dense.shape[1], page_size, dense.shape[3]), NAN)
        cache[table[sequences, places // page_size], :, places % page_size] = dense[
            sequences, :, places
        ]
        caches.append(cache.to(dtype or dense.dtype))
    junk = torch.tensor(JUNK_IDS)[torch.arange(table.numel()).view(table.shape) % len(JUNK_IDS)]
    is_used = torch.zeros_like(table, dtype=torch.bool)
    is_used[sequences, places // page_size] = True
    return *caches, torch.where(is_used, table, junk).int()


def check_paged(query, key, value, page_size=16, dtype=None, rearrange=None, **options):
    """Only the keys that a row sees are stored.

    Scales must be powers of two, so that the dense call's inputs are exact.
    """
    options = with_tensors(options)
    dense = {name: option for name, option in options.items() if "_scale" not in name}
    dense |= {"is_causal": True, "alignment": "bottom_right"}
    fill_padding(query, key, value, dense)
    is_kept = visible_keys(query.shape[2], key.shape[2], **options)
    stored = paginate(key, value, options["key_lengths"], page_size, dtype, is_kept)
    results = paged_attention(query, *(rearrange(*stored) if rearrange else stored), **options)

    def real(tensor, name):
        scale = options.get(name, torch.ones(()))
        return (tensor.to(dtype or tensor.dtype).double() * scale.view(-1, 1, 1)).to(query.dtype)

    key, value = real(key, "key_scale"), real(value, "value_scale")
    assert inaccuracy(results, query, key, value, **dense) is None
    return results
