"""What is fixed when a kernel is compiled. Everything else is a run-time argument."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

ELEMENT_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "bool": 1, "e4m3fn": 1, "e4m3fnuz": 1}
FP8_DTYPES = ("e4m3fn", "e4m3fnuz")
PAGE_RUN = 16
DECODE_ROWS = (16, 64)
DTYPES = ("bf16", "fp16", "fp32")
SCORINGS = ("folded", "scaled", "softcap")
BIAS_LAYOUTS = ("keys", "aligned", "strided")
LARGEST_HEAD_DIM = 256
# "backward_keys" gives the gradients of K and V; "backward_key" and "backward_value" give one.
# "backward_deltas" does the part of "backward_query" that the other gradients need, and
# "backward_rows" the part that the gradient of V needs.
BACKWARD = (
    "backward_query",
    "backward_deltas",
    "backward_rows",
    "backward_keys",
    "backward_key",
    "backward_value",
)
# These follow a one-pass backward kernel, and seldom have work.
REDO = ("backward_redo_query", "backward_redo_keys")
# The first and last Triton that each Gluon kernel builds on. Others get the portable kernels.
TUNED_KINDS = {
    "forward_hopper": ((3, 6), (3, 9)),
    "backward_hopper": ((3, 6), (3, 9)),
    "forward_pingpong": ((3, 7), (3, 9)),
}


@dataclass(frozen=True)
class KernelSpec:
    """The dispatcher derives one from each problem (`csrc/hip/backends/kernel_spec.cpp`).

    scoring
        "folded": a positive scale that is folded into the softmax's exponent.
        "scaled": any scale, applied to each score, as a floating bias needs.
        "softcap": any scale, then the soft cap.
    bias_layout
        "keys": the same for every row.
        "aligned": dense rows that are read in 16-byte vectors.
        "strided": anything else.
    kind
        "forward", or that of `ORDERING`, `OPENING` or a spec from one of the functions below.
    packed
        The sequences lie end to end, as in `varlen_attention`.
    pages
        The dtype of the caches of `paged_attention`.
    small_pages
        They hold fewer than `PAGE_RUN` keys.
    rows
        Of a decode kernel's tile.
    """

    dtype: str
    head_dim: int
    value_dim: int
    scoring: str = "folded"
    bias_dtype: str = "none"
    bias_layout: str = "none"
    kind: str = "forward"
    dropout: bool = False
    packed: bool = False
    pages: str = "none"
    small_pages: bool = False
    rows: int = 0

    @property
    def key_dtype(self) -> str:
        return self.dtype if self.pages == "none" else self.pages

    @property
    def is_plain_forward(self) -> bool:
        """Whether Hopper's tuned kernels are built for it. AMD's stops at D 128."""
        plain = KernelSpec(self.dtype, self.head_dim, self.head_dim, packed=self.packed)
        return self == plain and self.dtype != "fp32" and self.head_dim in (64, 128, 256)

    @property
    def name(self) -> str:
        if self.head_dim == 0:  # It reads only lengths.
            return self.kind
        parts = [self.kind, self.dtype, f"d{self.head_dim}"]
        if self.value_dim != self.head_dim:
            parts.append(f"dv{self.value_dim}")
        if self.scoring != "folded":
            parts.append(self.scoring)
        if self.bias_dtype != "none":
            parts += ["bias", self.bias_dtype, self.bias_layout]
        parts += ["dropout"] * self.dropout + ["packed"] * self.packed
        if self.pages != "none":
            parts += ["small"] * self.small_pages + ["pages", self.pages]
        if self.rows:
            parts.append(f"rows{self.rows}")
        return "_".join(parts)


ORDERING = KernelSpec("bf16", 0, 0, kind="order_by_length")
OPENING = KernelSpec("bf16", 0, 0, kind="open_queue")


def tuned_forward_specs(architecture: str, forward: KernelSpec) -> list[KernelSpec]:
    """What a call with many query rows asks for first."""
    if architecture == "sm_90":
        return [OPENING, replace(forward, kind="forward_hopper")] * forward.is_plain_forward
    is_built = forward.is_plain_forward and forward.head_dim <= 128
    return [replace(forward, kind="forward_pingpong")] * (is_built and architecture[:3] == "gfx")


def decode_specs(forward: KernelSpec) -> list[KernelSpec]:
    """What a call with few query rows asks for in this kernel's place."""
    if forward.bias_layout not in ("none", "keys"):
        return []
    # Arithmetic is not what limits these, so the scale is never folded.
    segment = replace(forward, kind="decode", scoring=forward.scoring.replace("folded", "scaled"))
    join = KernelSpec(forward.dtype, forward.value_dim, forward.value_dim, kind="decode_join")
    return [*(replace(segment, rows=rows) for rows in DECODE_ROWS), join]


def backward_specs(forward: KernelSpec) -> list[KernelSpec]:
    """All that the backward pass of this kernel may ask for."""
    kinds = [*BACKWARD, *["backward_bias"] * (forward.bias_dtype not in ("none", "bool"))]
    return [replace(forward, kind=kind) for kind in kinds]


def tuned_backward_specs(architecture: str, forward: KernelSpec) -> list[KernelSpec]:
    """What a one-pass backward may ask for besides, apart from `asm_helper_specs`."""
    if architecture == "sm_90":
        kinds = ["backward_begin", "backward_hopper", "backward_end", *REDO]
    else:
        kinds = [*REDO] * (architecture.startswith("gfx") and forward.head_dim == 128)
    return [replace(forward, kind=kind) for kind in kinds if forward.is_plain_forward]


def asm_helper_specs(architecture: str, backward_dtypes: Iterable[str] = ()) -> list[KernelSpec]:
    """All that the ASM backend may ask for on this architecture: forward, and these backwards."""
    if not architecture.startswith("gfx"):
        return []
    is_gfx9 = architecture != "gfx1250"
    dims = [(128, 128), (192, 128) if is_gfx9 else (64, 64)]
    finish = [KernelSpec("bf16", *pair, kind="asm_finish") for pair in dims]
    prepare = [KernelSpec("bf16", 0, 0, kind="asm_prepare")] * is_gfx9
    for_query = "backward_asm_query" if is_gfx9 else "backward_asm_unshuffle"
    backward = [
        KernelSpec(dtype, 128, 128, kind=kind)
        for dtype in backward_dtypes
        if dtype == "bf16" or (dtype == "fp16" and architecture == "gfx950")
        for kind in ("backward_asm_rows", for_query, "backward_asm_keys", "backward_deltas", *REDO)
    ]
    return prepare + finish + backward
