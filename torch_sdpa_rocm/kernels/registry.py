"""One record for each kind of generated kernel. The compiler and the selector both go by these."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from .aiter_families import ASM_KERNELS

FEATURES = ("bias", "softcap", "dropout", "sinks", "alibi")
# Beside "pages" themselves: a size that is no multiple of 16; fp8; `key_scale` or `value_scale`;
# and slots that overlap, or lie further apart than `LARGEST_ROW_STRIDE`.
PAGE_FEATURES = ("pages", "small pages", "fp8", "scales", "far slots")
MLA_DIMS = (576, 512)  # D and Dv
SCORINGS = ("folded", "scaled", "softcap")


@dataclass(frozen=True)
class Tiles:
    rows: int  # of a workgroup. For a kind over keys, this counts keys and `keys` counts rows.
    keys: int
    warps: int
    stages: int  # depth of the pipeline of loads
    waves_per_simd: int  # the occupancy that the compiler must leave registers for
    descriptors: int  # 1: the copy engine loads K and V, if their rows are 16-byte aligned
    # 1: a branch masks the edge tiles, and the pipeline of loads fills once. 2: they have a loop
    # of their own. AMD needs 2: with a branch between the products, the weights go through LDS.
    # For `amd/fwd_pingpong.py`, it chooses how a step is arranged.
    loops: int


@dataclass(frozen=True)
class Splitting:
    """A size of a decode kernel's tile, and how finely the keys are divided for it."""

    chips: tuple[str, ...]  # what their names begin with
    rows: int
    residents: int  # workgroups that fill a compute unit
    # And as many as even out sequences of unknown lengths. With 0, for a kernel that is slow to
    # start and end, a step's splits are as even as they can be in one round of workgroups.
    balancing: int
    shortest: int = 128  # keys of a split that fills the chip; one that balances has four times
    widest: int = MLA_DIMS[0]  # D that it is for


@dataclass(frozen=True)
class Tuned:
    """What a Gluon kernel serves, beside any lengths, band and packing, in place of the portable.

    A backward one gives dQ, dK and dV, from the shifts, deltas and redo flags that the last kind
    before it writes (`common/one_pass.py`). One with no chips runs only after another. The kind
    after a decode kernel takes the place of `decode_combine`.
    """

    chips: tuple[str, ...]
    tritons: tuple[tuple[int, int], tuple[int, int]]  # the first and last that it builds on
    head_dims: tuple[tuple[int, int], ...]  # D and Dv
    dtypes: tuple[str, ...] = ("bf16", "fp16")
    features: tuple[str, ...] = ()  # of `FEATURES` and `PAGE_FEATURES`
    scorings: tuple[str, ...] = ("folded",)  # as in `KernelSpec`
    before: tuple[str, ...] = ()  # the kinds that run around it
    after: tuple[str, ...] = ()
    # With fewer, the portable kernels' tiles are full and its own mostly empty.
    fewest_rows: int = 129
    fewest_keys: int = 0
    most_keys: int = 0  # 0 is no limit
    most_visible: int = 0  # keys that one row sees, unless Sq is at most 128
    most_rows: int = 0  # of a decode call, in all the heads that share a key head
    fewest_units: int = 0  # of the chip, for each key head of each sequence
    # Up to this D, the portable forward is faster with a floating bias for each head and row.
    slow_bias_dim: int = 0
    adds_dq: bool = False  # to an fp32 buffer, in no fixed order
    is_latent: bool = False  # It reads only keys, whose first columns are the values.


@dataclass(frozen=True)
class Kind:
    name: str
    source: str  # module and function
    grid: str  # `GridRule` in csrc/hip/select/tables.h gives the rules
    tiles: str | Tiles | Callable[[int], Tiles]  # its rows' name in the tile tables; else by D
    constants: dict[str, Any] = field(default_factory=dict)  # that differ from the usual
    is_over_keys: bool = False  # whether its tiles are of keys, and not of rows
    tuned: Tuned | None = None
    amd_options: dict[str, int] = field(default_factory=dict)  # for Triton
    llvm_pass: str | None = None  # the module in generator/amd_passes that rewrites its IR
    # Which parts of a call make variants of it: its "rows" (dtype, head sizes, packing, pages),
    # its "scores" (scale, soft cap, dropout, ALiBi), its "bias", and whether it has any "extras".
    depends_on: tuple[str, ...] = ("rows", "scores", "bias")
    bundled_by: str = ""  # the options of `precompile` that it needs, and its spec does not show
    # Of a decode kernel, by rising rows. A call gets the first that holds its rows, or the last.
    splittings: tuple[Splitting, ...] = ()

    @property
    def is_backward(self) -> bool:
        return "bwd" in self.name.split("_")


# For those that move memory. `asm_prepare` and those that rank take `rows` sequences at a time.
_MOVING = Tiles(rows=64, keys=0, warps=4, stages=1, waves_per_simd=0, descriptors=0, loops=1)


def _preprocess_tiles(head_dim: int) -> Tiles:
    """Each warp spends long on finding its tile, so there are few, and each takes four chunks."""
    warps, waves = (1, 6) if head_dim <= 64 else (2, 5)
    return replace(_MOVING, rows=32 if head_dim > 128 else 64, warps=warps, waves_per_simd=waves)


def _glue_tiles(head_dim: int) -> Tiles:
    """The fewer the waves, the more workgroups wait for memory at once."""
    return replace(_MOVING, warps=1 if head_dim <= 64 else 2 if head_dim <= 128 else 4)


def _whole_row_tiles(value_dim: int) -> Tiles:
    """Columns, and as many splits as registers hold."""
    columns = 1 << (value_dim - 1).bit_length()
    return replace(_MOVING, rows=columns, keys=min(8192 // columns, 64), warps=1)


_DQ, _DKDV = "portable.bwd_dq:bwd_dq", "portable.bwd_dkdv:bwd_dkdv"
_AMD, _HOPPER = ("gfx942", "gfx950", "gfx1250"), ("sm_90",)
_ROWS = ("rows",)
_TO_128 = tuple((dim, dim) for dim in range(32, 129, 8))
_OVER_128 = (*((dim, dim) for dim in range(136, 257, 8)), (192, 128))
_ON_AMD = Tuned(_AMD, ((3, 7), (3, 9)), _TO_128, features=FEATURES, scorings=SCORINGS)
_FWD_ON_AMD = replace(_ON_AMD, features=(*FEATURES, "pages", "small pages", "fp8", "scales"))
_BWD_ON_AMD = replace(_ON_AMD, before=("bwd_prepare",), fewest_keys=129)
_ON_HOPPER = Tuned(
    _HOPPER,
    ((3, 6), (3, 9)),
    _TO_128 + _OVER_128,
    features=FEATURES,
    scorings=SCORINGS,
    fewest_rows=65,
)
_STREAMED = tuple((dim, dim) for dim in range(64, 257, 16))
_DECODE_ON_AMD = replace(
    _ON_AMD,
    head_dims=(*_STREAMED, (192, 128)),
    features=("softcap", "sinks", "alibi", "pages", "fp8", "scales"),
    scorings=("scaled", "softcap"),
    after=("decode_combine_rows",),
    most_rows=16,
)
_STREAM = "amd.decode:decode_stream"
_FWD, _BWD = "amd.fwd_pingpong:fwd_pingpong", "amd.bwd_one_pass:bwd_one_pass"
_RESTORES_TANH = {"restores_tanh": True}
_PACK = "common.bias_packing:pack_bias"
# One head at a time, since its dQ must stay in cache too. Both kernels that round it count alike.
_HEAD_BY_HEAD = {"head_groups": 1}

# Of the tuned kinds that serve a call, the first is chosen.
# fmt: off
_RECORDS = [
    Kind("fwd", "portable.fwd:fwd", "tiles", "fwd"),
    Kind("bwd_dq", _DQ, "tiles", "bwd_dq"),
    # The part of it that dK and the bias's gradient need, and the part that dV needs. With a
    # residual, LLVM would take minutes over the second for gfx1250.
    Kind("bwd_delta", _DQ, "tiles", "bwd_dq", {"writes_dq": False}),
    Kind("bwd_lse", _DQ, "tiles", "bwd_dq",
         {"writes_dq": False, "corrects_delta": False, "has_residual": False}),
    Kind("bwd_dkdv", _DKDV, "tiles", "bwd_dkdv", is_over_keys=True),
    Kind("bwd_dk", _DKDV, "tiles", "bwd_dkdv", {"writes_dv": False}, is_over_keys=True),
    Kind("bwd_dv", _DKDV, "tiles", "bwd_dkdv", {"writes_dk": False}, is_over_keys=True),
    Kind("bwd_dbias", "portable.bwd_dbias:bwd_dbias", "bias_tiles",
         replace(_MOVING, rows=32, keys=32, warps=2)),
    Kind("bwd_dsinks", "portable.bwd_dsinks:bwd_dsinks", "heads",
         replace(_MOVING, rows=1024, keys=4, warps=16),  # rows, and batch elements
         depends_on=("rows", "scores"), bundled_by="--sinks"),
    Kind("bwd_redo_dq", _DQ, "strides", "bwd_dq", {"is_redo": True}),
    Kind("bwd_redo_dkdv", _DKDV, "strides", "bwd_dkdv", {"is_redo": True}, is_over_keys=True),
    Kind("order_by_length", "common.ordering:order_by_length", "ranks", replace(_MOVING, warps=1),
         depends_on=()),
    Kind("bwd_find_ends", "common.trimming:bwd_find_ends", "row_ends",
         replace(_MOVING, rows=256), depends_on=_ROWS, bundled_by="--bias bool"),
    Kind("bwd_trim", "common.trimming:bwd_trim", "trim", replace(_MOVING, rows=1024),
         depends_on=(), bundled_by="--bias bool"),
    Kind("pack_bias_by_row", _PACK, "bias_runs", _MOVING, depends_on=("bias",)),
    Kind("pack_bias_by_key", _PACK, "bias_runs", _MOVING, depends_on=("bias",),
         is_over_keys=True),

    Kind("decode", "decode.split_kv:decode", "splits", "decode",
         amd_options={"matrix_instr_nonkdim": 16},  # so that a wave can own 16 rows
         splittings=tuple(Splitting((chips,), rows, residents, 16)
                          for chips, residents in (("gfx", 8), ("sm", 2)) for rows in (16, 64))),
    # One workgroup to a unit leaves the fewest splits to combine, but none hides another's start.
    Kind("decode_few_heads", _STREAM, "splits", "decode_few_heads", llvm_pass="decode_hints",
         tuned=replace(_DECODE_ON_AMD, head_dims=tuple(d for d in _STREAMED if d in _TO_128),
                       fewest_keys=1024, fewest_units=8),
         splittings=(Splitting(_AMD, 16, 1, 0, 256),)),
    Kind("decode_stream", _STREAM, "splits", "decode_stream", llvm_pass="decode_hints",
         tuned=_DECODE_ON_AMD,
         # Whole rounds of workgroups: four of the narrowest share a unit, else two or three.
         splittings=(Splitting(("gfx950", "gfx1250"), 16, 2, 8, widest=64),
                     Splitting(_AMD, 16, 2, 6))),
    Kind("decode_combine", "decode.combine:decode_combine", "output_columns",
         replace(_MOVING, rows=32, keys=64, warps=1)),  # columns, and splits
    Kind("decode_combine_rows", "amd.decode_combine:decode_combine_rows", "output_columns",
         _whole_row_tiles, llvm_pass="decode_hints"),
    Kind("plan_step", "decode.plan:plan_step", "single", replace(_MOVING, rows=128, warps=1),
         depends_on=(), bundled_by="--paged query"),
    Kind("write_cache", "decode.write_cache:write_cache", "tiles",
         replace(_MOVING, rows=8, warps=2), depends_on=_ROWS),

    Kind("fwd_narrow", _FWD, "tiles", "fwd_narrow", _RESTORES_TANH, llvm_pass="pingpong_hints",
         tuned=replace(_FWD_ON_AMD, fewest_rows=65, most_visible=512)),
    Kind("fwd_pingpong", _FWD, "tiles", "fwd_pingpong", _RESTORES_TANH, llvm_pass="pingpong_hints",
         tuned=replace(_FWD_ON_AMD, head_dims=_TO_128 + _OVER_128)),
    Kind("mla", "amd.mla:mla", "splits", "mla", llvm_pass="mla_hints",
         tuned=replace(_ON_AMD, head_dims=(MLA_DIMS,), scorings=("scaled", "softcap"),
                       features=("softcap", "sinks", "alibi", "pages", "small pages", "fp8",
                                 "scales"), is_latent=True),
         splittings=tuple(Splitting(_AMD, rows, 1, 0) for rows in (16, 32, 64))),
    Kind("bwd_few_keys", _BWD, "tiles", "bwd_narrow", {"adds_dq": False},
         is_over_keys=True, llvm_pass="one_pass_hints",
         tuned=replace(_BWD_ON_AMD, fewest_rows=65, fewest_keys=33, most_keys=128)),
    Kind("bwd_narrow", _BWD, "tiles", "bwd_narrow", is_over_keys=True, llvm_pass="one_pass_hints",
         tuned=replace(_BWD_ON_AMD, after=("bwd_round_dq",), adds_dq=True,
                       most_visible=512)),
    Kind("bwd_one_pass", _BWD, "tiles", "bwd_one_pass",
         is_over_keys=True, llvm_pass="one_pass_hints",
         tuned=replace(_BWD_ON_AMD, after=("bwd_round_dq",), adds_dq=True)),
    # Registers hold so few of these keys that dQ's atomics would take longer than a second pass.
    Kind("bwd_wide_dkdv", _BWD, "tiles", "bwd_wide_dkdv", {"writes_dq": False},
         is_over_keys=True, llvm_pass="one_pass_hints",
         tuned=replace(_BWD_ON_AMD, head_dims=_OVER_128, after=("bwd_wide_dq",))),
    Kind("bwd_wide_dq", _BWD, "tiles", "bwd_wide_dq", {"writes_dq": False, "writes_dv": False},
         llvm_pass="one_pass_hints", tuned=replace(_ON_AMD, chips=())),
    Kind("bwd_prepare", "amd.dq_accum:bwd_prepare", "tiles", replace(_MOVING, rows=128, warps=2),
         depends_on=("rows", "extras")),
    Kind("bwd_round_dq", "amd.dq_accum:bwd_round_dq", "tiles", _MOVING, depends_on=_ROWS),

    Kind("fwd_hopper", "hopper.fwd:fwd_hopper", "queue", "fwd_hopper", _RESTORES_TANH,
         tuned=replace(_ON_HOPPER, features=(*FEATURES, "pages"), before=("open_queue",),
                       slow_bias_dim=64)),
    Kind("mla_hopper", "hopper.mla:mla_hopper", "splits",
         replace(_MOVING, keys=64, stages=2, waves_per_simd=3),
         tuned=replace(_ON_HOPPER, head_dims=(MLA_DIMS,), scorings=("scaled", "softcap"),
                       features=("softcap", "sinks", "alibi", *PAGE_FEATURES), is_latent=True),
         splittings=(Splitting(_HOPPER, 64, 1, 0),)),
    Kind("open_queue", "hopper.open_queue:open_queue", "ranks", replace(_MOVING, warps=1),
         depends_on=()),
    Kind("bwd_hopper", "hopper.bwd:bwd_hopper", "queue", "bwd_hopper", _HEAD_BY_HEAD,
         is_over_keys=True,
         tuned=replace(_ON_HOPPER, before=("bwd_preprocess",), after=("bwd_postprocess",),
                       fewest_keys=33, adds_dq=True)),
    Kind("bwd_preprocess", "hopper.dq_accum:bwd_preprocess", "tiles", _preprocess_tiles,
         depends_on=("rows", "extras")),
    Kind("bwd_postprocess", "hopper.dq_accum:bwd_postprocess", "after_queue",
         replace(_MOVING, waves_per_simd=8), _HEAD_BY_HEAD,  # All its workgroups run at once.
         depends_on=_ROWS),

    Kind("asm_prepare", "aiter_glue.fwd:asm_prepare", "single", replace(_MOVING, rows=256),
         depends_on=()),
    Kind("asm_finish", "aiter_glue.fwd:asm_finish", "tiles",
         replace(_MOVING, rows=512, keys=32)),
    Kind("asm_bwd_preprocess", "aiter_glue.bwd:asm_bwd_preprocess", "tiles", _glue_tiles,
         {"fused_exponent": False}),  # AITER's kernels take their logsumexp in base e.
    Kind("asm_bwd_dq_convert", "aiter_glue.bwd:asm_bwd_dq_convert", "tiles", _MOVING),
    Kind("asm_bwd_dq_unshuffle", "aiter_glue.bwd:asm_bwd_dq_convert", "tiles", _MOVING,
         {"unshuffles": True}),
    Kind("asm_bwd_dkdv_reduce", "aiter_glue.bwd:asm_bwd_dkdv_reduce", "tiles", _glue_tiles,
         is_over_keys=True),
]
# fmt: on
KINDS = {kind.name: kind for kind in _RECORDS}


def asm_backward_dims(architecture: str) -> set[tuple[int, int]]:
    """Of those that take a residual."""
    kernels = (k for k in ASM_KERNELS if k.architecture == architecture and k.is_backward)
    return {dims for k in kernels if "no_residual" not in k.traits for dims in k.head_dims}


def residual_dims(architecture: str) -> set[tuple[int, int]]:
    """Those of the chip's one-pass backward kernels, for which forward keeps a residual."""
    tuned = [kind.tuned for kind in KINDS.values() if kind.tuned and kind.is_backward]
    ours = {dims for serves in tuned if architecture in serves.chips for dims in serves.head_dims}
    return ours | asm_backward_dims(architecture)
