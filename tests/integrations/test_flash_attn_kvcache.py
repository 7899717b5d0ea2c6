"""`flash_attn_with_kvcache` keeps FlashAttention-2's meaning, held to the fp64 oracle."""

import inspect

import pytest
import torch

from support.checks import INF, NAN, assert_accurate, assert_same, random_inputs
from support.graphs import Graph
from support.pages import paginate
from torch_sdpa_rocm import flash_attn, record
from torch_sdpa_rocm.flash_attn import _kvcache, flash_attn_with_kvcache
from torch_sdpa_rocm.testing import emulate

CAPACITY = 96
CAUSAL = {"is_causal": True}
SLOPES = torch.tensor([[0.01, 0.02, 0.05, 0.1], [0.2, 0.0, 0.03, 0.07], [0.04, 0.3, 0.06, 0.08]])
# FlashAttention's arguments, and what they mean to the oracle.
CONVENTIONS = {
    "defaults": ({}, {}),
    "causal": ({"causal": True, "softmax_scale": 0.2}, CAUSAL | {"scale": 0.2}),
    "window": ({"window_size": (9, 1)}, {"window_left": 9, "window_right": 1}),
    "capped": ({"causal": True, "window_size": (9, 3), "softcap": 1.5}, CAUSAL | {"window_left": 9, "softcap": 1.5}),
    "alibi": ({"alibi_slopes": SLOPES}, {"alibi_slopes": SLOPES}),
    "causal_alibi": ({"causal": True, "alibi_slopes": SLOPES[0]}, CAUSAL | {"alibi_slopes": SLOPES[0]}),
}  # fmt: skip
LAYOUTS = ["dense", "leftpad", "indexed", "indexed_leftpad", "paged"]


def turned(x, angles, is_interleaved):
    """`[B, H, S, D]` by `[B, S, pairs]`, as complex numbers."""
    pairs, x = angles.shape[-1], x.clone()
    first = torch.arange(pairs) * (2 if is_interleaved else 1)
    second = first + (1 if is_interleaved else pairs)
    numbers = torch.complex(x[..., first].double(), x[..., second].double()) * angles[:, None]
    x[..., first], x[..., second] = numbers.real.to(x.dtype), numbers.imag.to(x.dtype)
    return x


class Step:
    """`key` and `value` are what the sequences hold afterwards. All else in the caches is NaN."""

    def __init__(self, layout, rows=3, new=3, before=(70, 0, 14), dim=64, dtype=torch.bfloat16):
        self.query, self.key, self.value = random_inputs(
            3, 4, rows, CAPACITY, key_heads=2, dim=dim, dtype=dtype
        )
        self.before = torch.tensor(before, dtype=torch.int32)
        self.starts = self.before // 3 if "leftpad" in layout else 0 * self.before
        self.layout, self.after = layout, self.before + new
        self.new = torch.arange(3)[:, None], slice(None), self.before[:, None] + torch.arange(new)
        self.arguments = {"q": self.query.transpose(1, 2), "cache_seqlens": self.before}
        if new:
            self.arguments |= {"k": self.key[self.new], "v": self.value[self.new]}
        if "leftpad" in layout:
            self.arguments["cache_leftpad"] = self.starts
        self.arguments |= self.stored(self.after)
        self.arguments |= {n: x for n, x in self.stored(self.before).items() if n.endswith("cache")}

    def stored(self, ends):
        places = torch.arange(CAPACITY)
        is_kept = (places >= self.starts[:, None]) & (places < ends[:, None])
        if self.layout == "paged":
            with torch.random.fork_rng():
                torch.manual_seed(1)
                *caches, table = paginate(self.key, self.value, ends, 24, is_kept=is_kept)
            found = {"block_table": table}
        else:
            entries = torch.tensor([4, 0, 2] if "indexed" in self.layout else [0, 1, 2]).int()
            caches = self.key.new_full((2, 5, *self.key.shape[1:]), NAN)
            for cache, dense in zip(caches, (self.key, self.value), strict=True):
                cache[entries] = dense.masked_fill(~is_kept[:, None, :, None], NAN)
            found = {"cache_batch_idx": entries} if "indexed" in self.layout else {}
        k_cache, v_cache = (cache.transpose(1, 2).contiguous() for cache in caches)
        return found | {"k_cache": k_cache, "v_cache": v_cache}

    def turn(self, pairs, is_interleaved, rows_advance):
        angles = 6.3 * torch.rand(CAPACITY, pairs)
        cos, sin = angles.cos().to(self.key.dtype), angles.sin().to(self.key.dtype)
        self.arguments |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": is_interleaved}  # fmt: skip
        angles = torch.complex(cos.double(), sin.double())
        positions = self.before[:, None] + torch.arange(self.query.shape[2]) * rows_advance
        self.query = turned(self.query, angles[positions], is_interleaved)
        self.key[self.new] = turned(self.key, angles[None], is_interleaved)[self.new]

    def check(self, arguments, meaning, function=flash_attn_with_kvcache):
        output, logsumexp = function(**self.arguments, **arguments, return_softmax_lse=True)
        assert output.is_contiguous() and not logsumexp.isneginf().any()
        for name, expected in self.stored(self.after).items():
            torch.testing.assert_close(self.arguments[name], expected, equal_nan=True)
        logsumexp = logsumexp.masked_fill(logsumexp == INF, -INF)
        if "alibi_slopes" in meaning and "is_causal" in meaning:  # FlashAttention adds slope * j.
            own_keys = (self.after - self.starts)[:, None] + torch.arange(-output.shape[1], 0)
            logsumexp -= meaning["alibi_slopes"][..., None] * own_keys[:, None]
        ranges = {"key_starts": self.starts, "key_lengths": self.after, "alignment": "bottom_right"}
        results = output.transpose(1, 2), logsumexp
        assert_accurate(results, self.query, self.key, self.value, **ranges, **meaning)


def test_signature():
    parameters = inspect.signature(flash_attn_with_kvcache).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
        "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, "
        "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
        "rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False"
    )
    assert flash_attn.flash_attn_interface.flash_attn_with_kvcache is flash_attn_with_kvcache


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("rows", "new"), [(1, 1), (5, 2), (3, 0)])
def test_conventions(rows, new, layout, convention):
    arguments, meaning = CONVENTIONS[convention]
    with record() as passes:
        Step(layout, rows, new).check(arguments, meaning)
    is_paged = layout in ("indexed", "paged") and (rows == 1 or "causal" in arguments)
    assert [run.operator for run in passes] == ["paged_attention" if is_paged else "attention"]


@pytest.mark.parametrize("layout", ["leftpad", "paged"])
@pytest.mark.parametrize(("pairs", "is_interleaved"), [(32, True), (8, True), (32, False), (8, False)])  # fmt: skip
@pytest.mark.parametrize(
    ("window", "rows_advance"),
    [((-1, -1), False), ((-1, 0), True), ((9, -1), True), ((CAPACITY, CAPACITY), False)],
)
def test_rotary_embeddings(layout, pairs, is_interleaved, window, rows_advance):
    step = Step(layout, rows=4, new=3, dtype=torch.float32)
    step.turn(pairs, is_interleaved, rows_advance)
    sides = zip(("window_left", "window_right"), window, strict=True)
    step.check({"window_size": window}, {name: side for name, side in sides if side >= 0})


@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["leftpad", "paged"])
def test_on_each_backend(backend, layout):
    step = Step(layout, dim=128)
    step.turn(16, False, True)
    step.check(*CONVENTIONS["causal"])


@pytest.mark.parametrize("length", [40, torch.tensor(40), None])
def test_one_length_for_all(length):
    step = Step("dense", new=2 if length else 0, before=[int(length or CAPACITY)] * 3)
    step.arguments["cache_seqlens"] = length
    step.check(*CONVENTIONS["causal"])


def test_there_is_no_backward_pass_and_no_cast():
    step = Step("paged")
    step.arguments["k"].requires_grad_()
    with torch.autocast("cpu", torch.float16):
        output = flash_attn_with_kvcache(**step.arguments)
    assert not output.requires_grad and output.dtype == torch.bfloat16


@pytest.mark.parametrize("layout", ["dense", "indexed_leftpad", "paged"])
def test_it_compiles_whole(layout):
    torch.compiler.reset()
    step = Step(layout, dtype=torch.float32)
    step.turn(8, True, True)
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    step.check(*CONVENTIONS["causal_alibi"], compiled)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_captured_call_replays_with_new_lengths(device, layout):
    with torch.device(device):
        step = Step(layout)
        step.turn(8, True, True)

    def call():
        return flash_attn_with_kvcache(**step.arguments, causal=True)

    call()
    graph = Graph() if device == "cpu" else torch.cuda.CUDAGraph()
    with graph if device == "cpu" else torch.cuda.graph(graph):
        output = call()
    step.before += torch.tensor([-5, 3, 2], dtype=torch.int32, device=device)
    graph.replay()
    assert_same([output], [call()])


@pytest.mark.parametrize("layout", ["dense", "indexed", "paged"])
def test_bad_places_in_gpu_memory_touch_no_other_sequence(layout, monkeypatch):
    monkeypatch.setattr(_kvcache, "_check_on_host", lambda *_: None)  # As it is for a GPU's.
    good, outputs = Step(layout, dim=128, before=(CAPACITY - 3, 0, 14)), []
    expected = good.stored(good.after)
    with emulate("gfx950"):
        outputs.append(flash_attn_with_kvcache(**good.arguments, causal=True)[1:])
        bad = good.arguments | {"cache_seqlens": good.before.clone()}
        for length in (CAPACITY, 2**31 - 2, -3):
            bad["cache_seqlens"][0] = length
            outputs.append(flash_attn_with_kvcache(**bad, causal=True)[1:])
        for name in {"cache_batch_idx", "block_table"} & {*bad}:
            for junk in (-1, 2**31 - 1):
                wrong = {name: bad[name].index_fill(0, torch.tensor(0), junk)}
                outputs.append(flash_attn_with_kvcache(**good.arguments | wrong, causal=True)[1:])
    assert_same(outputs, outputs[:1] * len(outputs))
    for name in ("k_cache", "v_cache"):
        torch.testing.assert_close(bad[name], expected[name], equal_nan=True)


def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


ROTARY = {"rotary_cos": ones(CAPACITY, 8), "rotary_sin": ones(CAPACITY, 8)}
TABLE = torch.zeros(3, 1, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": ones(3, 4, 64)}, r"q must be \[B, Sq, Hq, D\]"),
        ({"k_cache": ones(5, CAPACITY, 2, 32)}, r"k_cache must be \[entries, S, Hk, 64\]"),
        ({"v_cache": ones(5, 8, 2, 64)}, r"v_cache must be \[5, 96, 2, Dv\]"),
        ({"q": ones(3, 3, 4, 64).half()}, "must have q's torch.float16"),
        ({"q": ones(6, 3, 4, 64)}, "must hold q's 6 sequences, got 5"),
        ({"k": ones(2, 3, 2, 64)}, r"k must be \[3, new, 2, 64\]"),
        ({"v": None}, "k and v go together"),
        (ROTARY | {"k": None, "v": None}, "rotary_cos needs both"),
        (ROTARY | {"rotary_sin": None}, r"rotary_sin must be \[96, 8\], got NoneType"),
        ({name: table[:90] for name, table in ROTARY.items()}, "a row for each of the cache's 96"),
        (dict.fromkeys(ROTARY, ones(CAPACITY, 40)), "at most 32 columns"),
        (ROTARY | {"q": ones(3, 30, 4, 64), "causal": True}, "too short for q's rows"),
        ({"cache_seqlens": None}, "k and v need cache_seqlens"),
        ({"cache_seqlens": 94}, "leave room in the cache for k: at most 93, got 94"),
        ({"cache_seqlens": torch.tensor([1, 94, 1])}, "leave room in the cache for k"),
        ({"cache_seqlens": torch.tensor([1, -1, 1])}, "cache_seqlens must be at least 0"),
        ({"cache_seqlens": torch.ones(3)}, "cache_seqlens must be int32 or int64"),
        ({"cache_batch_idx": torch.tensor([0, 5, 1])}, "cache_batch_idx points outside"),
        ({"block_table": TABLE - 1}, "block_table points outside the cache where k"),
        ({"block_table": TABLE - 1, "k": None, "v": None}, "block_table points outside the cache"),
        ({"block_table": TABLE, "cache_leftpad": TABLE[:, 0]}, "cache_leftpad or block_table"),
        ({"block_table": TABLE, "cache_batch_idx": TABLE[:, 0]}, "cache_batch_idx or block_table"),
        ({"cache_seqlens": torch.tensor(1, device="meta")}, "cache_seqlens must be on q's device"),
        ({"num_splits": 1}, "num_splits must be 0"),
    ],
)
def test_refusals_leave_the_cache_alone(changes, message):
    step = Step("dense")
    with pytest.raises(RuntimeError, match=message):
        flash_attn_with_kvcache(**step.arguments | changes)
    torch.testing.assert_close(step.arguments["k_cache"], step.stored(step.before)["k_cache"], equal_nan=True)  # fmt: skip
