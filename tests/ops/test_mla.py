"""MLA decode: many heads on one key head of 576, whose first 512 columns are the values."""

import pytest
import torch

from support.checks import assert_accurate
from support.pages import paginate
from support.steps import assert_call_accurate, check_step, make_step
from torch_sdpa_rocm import paged_attention

MLA = {"dims": (576, 512), "is_latent": True, "page_size": 64}
LENGTHS = [0, 1, 63, 64, 65, 700]


@pytest.mark.sampled
@pytest.mark.parametrize("heads", [16, 40, 128])
def test_heads(backend, heads):
    check_step([1] * 6, LENGTHS, heads=(heads, 1), padding=(0, 2), **MLA)


@pytest.mark.sampled
@pytest.mark.parametrize("page_size", [1, 16, 528])
def test_drafted_tokens_and_page_sizes(backend, page_size):
    check_step([4, 1, 0, 3], [600, 130, 9, 2], heads=(16, 1), **MLA | {"page_size": page_size})


@pytest.mark.sampled
@pytest.mark.parametrize("cache", [torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=str)
def test_fp8(backend, cache):
    scales = {"key_scale": [0.5], "value_scale": [2.0]}
    check_step([1, 1, 1], [600, 65, 1], heads=(16, 1), cache=cache, **scales, **MLA)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=str)
def test_every_fp8_number(backend, dtype):
    """With one key, the output is its value. A NaN spoils the whole row, so each has its own."""
    numbers = torch.arange(256).to(torch.uint8).view(dtype)
    finite = numbers.float().nan_to_num(0).repeat(3)[:576]
    cache = torch.zeros(2, 1, 64, 576)
    cache[:, 0, 0], cache[1, 0, 0, 7] = finite, torch.nan
    cache, query = cache.to(dtype), torch.zeros(2, 16, 576, dtype=torch.bfloat16)
    table, offsets = torch.arange(2)[:, None], torch.arange(3)
    arguments = query, cache, cache[..., :512], table, torch.ones(2, dtype=torch.int32)
    output, _ = paged_attention(*arguments, cu_seqlens_q=offsets, max_seqlen_q=1)
    assert torch.equal(output[0].float(), finite[:512].expand(16, -1))
    assert output[1, :, 7].isnan().all()


@pytest.mark.sampled
def test_fp16_a_window_sinks_alibi_and_a_soft_cap(backend):
    options = {"sinks": torch.randn(16), "alibi_slopes": torch.rand(3, 16) / 8, "softcap": 9.0}
    options |= {"window_left": 300, "dtype": torch.float16}
    check_step([2, 1, 1], [700, 40, 0], heads=(16, 1), **options, **MLA)


@pytest.mark.sampled
def test_a_long_chunk_under_a_hint_of_one_token(backend):
    call, dense = make_step([1, 20], [100, 90], heads=(16, 1), **MLA)
    call["max_seqlen_q"] = 1 if backend.is_gpu_like else 20
    assert_call_accurate(paged_attention(**call), call, dense)


@pytest.mark.sampled
def test_padded_queries_and_a_page_out_of_range(backend):
    query = torch.randn(3, 16, 2, 576, dtype=torch.bfloat16)
    key = torch.randn(3, 1, 600, 576, dtype=torch.bfloat16)
    lengths = {"key_lengths": torch.tensor([600, 70, 5]), "query_lengths": torch.tensor([2, 1, 0])}
    cache, _, table = paginate(key, key, lengths["key_lengths"], 16)
    is_kept = torch.ones(3, 1, 1, 600, dtype=torch.bool)
    if backend.is_gpu_like:
        table[0, 5], is_kept[0, ..., 80:96] = 10**6, False
    results = paged_attention(query, cache, cache[..., :512], table, **lengths)
    options = {"is_causal": True, "alignment": "bottom_right", "bias": is_kept}
    assert_accurate(results, query, key, key[..., :512], **lengths, **options)
