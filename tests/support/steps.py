"""Packed queries over pages, held to the oracle on each sequence by itself."""

import itertools

import torch

from torch_sdpa_rocm import paged_attention
from torch_sdpa_rocm.testing._accuracy import inaccuracy

from .checks import NAN, assert_same, random_inputs, with_tensors
from .pages import paginate, visible_keys


def assert_step_accurate(results, query, offsets, dense, is_kept=None, **options):
    """`dense(b)` gives a sequence's real keys and values, as `[1, Hk, length, D]`."""
    output, logsumexp = results
    for padding in (slice(0, offsets[0]), slice(offsets[-1], None)):
        assert not output[padding].any() and logsumexp[:, padding].isneginf().all()
    options |= {"is_causal": True, "alignment": "bottom_right"}
    for number, (begin, end) in enumerate(itertools.pairwise(offsets)):
        if begin == end:
            continue
        own = dict(options)
        if "alibi_slopes" in own and own["alibi_slopes"].dim() == 2:
            own["alibi_slopes"] = own["alibi_slopes"][number]
        key, value = dense(number)
        if is_kept is not None:
            own["bias"] = is_kept[number, : key.shape[2]]
        found = output[None, begin:end].transpose(1, 2), logsumexp[None, :, begin:end]
        rows = query[None, begin:end].transpose(1, 2)
        assert inaccuracy(found, rows, key, value, **own) is None, f"sequence {number}"


def make_step(
    rows,
    lengths,
    heads=(4, 2),
    dims=(128, 128),
    page_size=16,
    dtype=torch.bfloat16,
    cache=None,
    padding=(0, 0),
    is_latent=False,
    **options,
):
    """The arguments of a call, and its `dense`. Scales must be powers of two.

    Whatever no row sees is NaN or junk. `padding` counts the tokens before and after the sequences.
    """
    options, key_lengths = with_tensors(options), torch.tensor(lengths)
    most = max(*lengths, 1)
    sizes = {"key_heads": heads[1], "dim": dims[0], "value_dim": dims[1], "dtype": dtype}
    _, key, value = random_inputs(len(rows), heads[0], 1, most, **sizes)
    value = key[..., : dims[1]] if is_latent else value
    offsets = list(itertools.accumulate(rows, initial=padding[0]))
    query = torch.full([offsets[-1] + padding[1], heads[0], dims[0]], NAN, dtype=dtype)
    query[offsets[0] : offsets[-1]].normal_()
    is_kept = visible_keys(max(rows), most, key_lengths, torch.tensor(rows), **options)
    key_cache, value_cache, table = paginate(key, value, key_lengths, page_size, cache, is_kept)

    def dense(number):
        def real(tensor, name):
            stored = tensor[number, None, :, : lengths[number]].to(cache or dtype).double()
            return (stored * options.get(name, torch.ones(())).view(-1, 1, 1)).to(dtype)

        return real(key, "key_scale"), real(value, "value_scale")

    return {
        "query": query,
        "key_cache": key_cache,
        "value_cache": key_cache[..., : dims[1]] if is_latent else value_cache,
        "block_table": table,
        "key_lengths": key_lengths,
        "cu_seqlens_q": torch.tensor(offsets, dtype=torch.int32),
        "max_seqlen_q": max(rows),
        **options,
    }, dense


def assert_call_accurate(results, call, dense, offsets=None, is_kept=None):
    names = "window_left", "scale", "softcap", "sinks", "alibi_slopes"
    options = {name: call[name] for name in names if name in call}
    offsets = offsets or call["cu_seqlens_q"].tolist()
    assert_step_accurate(results, call["query"], offsets, dense, is_kept, **options)


def check_step(rows, lengths, **options):
    """Calls both operators, `.out` with NaN in its buffers."""
    call, dense = make_step(rows, lengths, **options)
    results = paged_attention(**call)
    assert_call_accurate(results, call, dense)
    output, logsumexp = (torch.full_like(result, NAN) for result in results)
    torch.ops.sdpa_rocm.paged_attention.out(**call, output=output, logsumexp=logsumexp)
    assert_same((output, logsumexp), results)
    return results
