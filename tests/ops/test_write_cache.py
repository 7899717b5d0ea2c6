"""`write_cache` stores exactly the tokens that have a slot, and touches nothing else."""

import pytest
import torch

from torch_sdpa_rocm import paged_attention, write_cache

FP8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz]


def make_write(tokens=37, page_size=16, dims=(128, 128), dtype=torch.bfloat16, cache=None):
    pages = 2 * tokens // page_size + 2
    slots = torch.randperm(pages * page_size)[:tokens]
    slots[::5] = -1
    call = {"slots": slots, "value": None, "value_cache": None}
    for name, dim in zip(("key", "value"), dims, strict=False):
        call[name] = torch.randn(tokens, 3, dim, dtype=dtype)
        call[f"{name}_cache"] = torch.randn(pages, 3, page_size, dim).to(cache or dtype)
    return call


def check_write(call):
    expected = {}
    for name in ("key", "value"):
        if (cache := call[f"{name}_cache"]) is None:
            continue
        rows = call[name].float() / call.get(f"{name}_scale", torch.ones(())).view(-1, 1)
        if cache.element_size() == 1:
            rows = rows.clamp(torch.finfo(cache.dtype).min, torch.finfo(cache.dtype).max)
        wanted, rows = cache.float().cpu().clone(), rows.cpu().to(cache.dtype).float()
        for token, slot in enumerate(call["slots"].tolist()):
            page, place = divmod(slot, cache.shape[2])
            if 0 <= page < len(cache):
                wanted[page, :, place] = rows[token]
        expected[f"{name}_cache"] = wanted
    write_cache(**call)
    for name, wanted in expected.items():
        torch.testing.assert_close(call[name].float().cpu(), wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("page_size", [1, 7, 16, 528])
@pytest.mark.sampled
def test_page_sizes(backend, page_size):
    check_write(make_write(page_size=page_size))


@pytest.mark.parametrize(
    ("dims", "dtype", "cache"),
    [
        ((576,), torch.bfloat16, None),
        ((20, 3), torch.float32, None),
        ((64, 48), torch.float16, FP8[0]),
    ],
    ids=str,
)
@pytest.mark.sampled
def test_head_sizes_dtypes_and_no_values(backend, dims, dtype, cache):
    check_write(make_write(dims=dims, dtype=dtype, cache=cache))


@pytest.mark.parametrize("cache", [*FP8, None], ids=str)
@pytest.mark.sampled
def test_scales(backend, cache):
    scales = {
        "key_scale": torch.tensor([0.3, 9, 1e-3, 9, 7.0])[::2],
        "value_scale": torch.tensor(0.011),
    }
    check_write(make_write(cache=cache) | scales)


@pytest.mark.parametrize("cache", FP8, ids=str)
def test_every_bf16_number_is_rounded_to_nearest_and_saturated(backend, cache):
    call = make_write(171, cache=cache)
    call["slots"] = torch.arange(171)
    call["key"].view(-1)[:65536] = torch.arange(65536).to(torch.int16).view(torch.bfloat16)
    check_write(call)


def side_by_side(call):
    both = torch.cat([call["key_cache"], call["value_cache"]], 3)
    return dict(zip(("key_cache", "value_cache"), both.chunk(2, 3), strict=True))


LAYOUTS = {
    "side_by_side": side_by_side,
    "slots_first": lambda call: {"key_cache": call["key_cache"].transpose(1, 2).contiguous().transpose(1, 2)},
    "columns_apart": lambda call: {name: call[name].mT.contiguous().mT for name in ("key", "value_cache")},
    "fused_projection": lambda call: dict(zip(("key", "value"), torch.cat([call["key"], call["value"]], 1).chunk(2, 1), strict=True)),
    "int32_slots_apart": lambda call: {"slots": call["slots"].int().repeat_interleave(2)[::2]},
    "int16_slots": lambda call: {"slots": call["slots"].short()},
    "all_skipped": lambda call: {"slots": torch.full_like(call["slots"], -(2**40))},
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sampled
def test_layouts(backend, layout):
    call = make_write()
    check_write(call | LAYOUTS[layout](call))


@pytest.mark.parametrize("slot", [96, 2**32 + 1])
def test_a_slot_past_the_pool_is_skipped_in_gpu_memory_and_refused_on_the_cpu(backend, slot):
    call = make_write()
    call["slots"][-1] = slot
    if backend.is_gpu_like:
        return check_write(call)
    before = call["key_cache"].clone()
    with pytest.raises(
        RuntimeError, match=rf"slots\[36\] must be below the 96 slots .* got {slot}"
    ):
        write_cache(**call)
    assert torch.equal(call["key_cache"], before)


@pytest.mark.launches_nothing
def test_no_tokens(backend):
    check_write(make_write(0))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda c: {"key": c["key"][0]}, r"must have shapes \[T, Hk, D\]"),
        (lambda c: {"key": c["key"].int()}, "key must be bfloat16"),
        (lambda c: {"key": c["key"].requires_grad_()}, "not differentiable, but key"),
        (lambda c: {"key": None}, "key must be a tensor"),
        (lambda c: {"value": None}, "got only value_cache"),
        (lambda c: {"value": c["value"][1:]}, r"must have shapes \[37, 3, Dv\]"),
        (lambda c: {"value": c["value"].half()}, "value must have the key's dtype"),
        (lambda c: {"key_cache": c["key_cache"].half()}, "or the key's bfloat16, got float16"),
        (lambda c: {"key_cache": c["key_cache"][:1].expand(6, -1, -1, -1)}, "overlap itself"),
        (lambda c: {"value_cache": c["key_cache"]}, "For MLA"),
        (lambda c: {"value_cache": c["value_cache"]._neg_view()}, "must be a plain tensor"),
        (lambda c: {"key": c["key_cache"].view(-1, 3, 128)[:37]}, "not share memory with key"),
        (lambda c: {"slots": c["slots"][1:]}, r"slots must have shape \[37\]"),
        (lambda c: {"slots": c["slots"].float()}, "slots must have an integer dtype"),
        (lambda c: {"key_scale": torch.ones(2)}, r"one element or of shape \[3\]"),
    ],
)
def test_refusals(change, complaint):
    call = make_write()
    with pytest.raises(RuntimeError, match=complaint):
        write_cache(**call | change(call))


def test_under_autocast_the_rows_follow_their_caches():
    call = make_write()
    call["slots"] = torch.arange(37)
    with torch.autocast("cpu", dtype=torch.float16):
        write_cache(**call | {"key": call["key"].float()})
    assert torch.equal(call["key_cache"][0].transpose(0, 1), call["key"][:16])


@pytest.mark.parametrize("dims", [(128, 128), (576,)], ids=str)
def test_opcheck(dims):
    torch.library.opcheck(torch.ops.sdpa_rocm.write_cache.default, (), make_write(dims=dims))


def test_compiled_code_writes_to_interleaved_views():
    def write(both, key, value, slots):
        write_cache(key, value, both[..., :128], both[..., 128:], slots)

    call = make_write()
    both = torch.cat([call["key_cache"], call["value_cache"]], 3)
    torch.compile(write, fullgraph=True)(both, call["key"], call["value"], call["slots"])
    write_cache(**call)
    assert torch.equal(both, torch.cat([call["key_cache"], call["value_cache"]], 3))


@pytest.mark.parametrize("is_latent", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_layer_takes_each_layers_views_of_one_pool(is_latent, dynamic):
    table, lengths, slots = torch.tensor([[1, 0]]), torch.tensor([20]), torch.tensor([3])

    def layer(query, key, key_cache, value_cache):
        write_cache(key, None if is_latent else key, key_cache, None if is_latent else value_cache, slots)  # fmt: skip
        return paged_attention(query, key_cache, value_cache, table, lengths)[0]

    def views(pages):
        return pages[..., :64], pages[..., :32] if is_latent else pages[..., 64:]

    torch.compiler.reset()
    compiled, pool = (
        torch.compile(layer, fullgraph=True, dynamic=dynamic),
        torch.randn(3, 2, 1, 16, 128),
    )
    inputs, twin = (torch.randn(1, 4, 1, 64), torch.randn(1, 1, 64)), pool.clone()
    for pages, expected in zip(pool, twin, strict=True):
        assert torch.equal(compiled(*inputs, *views(pages)), layer(*inputs, *views(expected)))
    assert torch.equal(pool, twin)
