"""The compile-time arguments. The generator derives them from a spec, its kind and its tiles."""

from dataclasses import dataclass, replace

from .chips import Chip

# The ways to arrange a step of `amd/fwd_pingpong.py`, which `Constants.loops` chooses among.
EARLY = 1  # The products end by reading the next step's K.
LATE = 2  # K is read as it is used, which spares registers and a buffer.
ALONE = 3  # As that, for one wave to a SIMD: its products hide its own exponentials.


@dataclass(frozen=True)
class Constants:
    name: str  # becomes the symbol, so that profilers tell the variants apart
    chip: Chip
    waves: int
    head_dim: int
    value_dim: int
    scoring: str
    fused_exponent: bool
    has_residual: bool  # whether it may be given one
    bias_layout: str
    adds_bias: bool  # whether it is a floating one
    dropout: bool
    alibi: bool
    extras: bool
    is_over_keys: bool
    packed: bool  # the queries, and the keys too unless they are paged
    paged: bool
    fp8: str
    casts_fp8: bool  # whether Triton's own cast widens it with the chip's instruction
    paired_values: bool
    queries_in_fp16: bool
    key_alignment: int  # of the first key, or row, of each tile in a loop
    tile_rows: int
    tile_keys: int
    stages: int
    loops: int
    descriptors: bool
    # A kind's record may change these.
    head_groups: int = 8  # that run side by side, on a chip without XCDs
    writes_dq: bool = True
    writes_dk: bool = True
    writes_dv: bool = True
    corrects_delta: bool = True
    adds_dq: bool = True  # by atomics, if it is over keys
    is_redo: bool = False  # It follows a one-pass kernel, and seldom has work.
    unshuffles: bool = False
    restores_tanh: bool = False  # It adds to each row's maximum the 1/2 that `lowers_tanh` takes.

    @property
    def lowers_tanh(self) -> bool:
        """To `(tanh - 1) / 2`, which spares an instruction. A floating bias would round it."""
        return self.restores_tanh and self.scoring == "softcap" and not self.adds_bias

    @property
    def interleaves_residual(self) -> bool:
        """Putting wider rows in order would take registers that a tuned forward lacks."""
        return self.chip.interleaves_residual and self.value_dim in (128, 256)

    @property
    def has_small_pages(self) -> bool:
        return self.paged and self.key_alignment == 1

    @property
    def copies(self) -> str:
        """Of K and V, as `Chip.async_copies`. Those cannot widen, nor gather single keys."""
        return "none" if self.fp8 != "none" or self.has_small_pages else self.chip.async_copies

    @property
    def lands_early(self) -> bool:
        """While the wave weighs. Among WMMAs, each write of a fresh value would wait for them."""
        return self.copies == "none" and self.chip.matrix == "wmma"

    @property
    def is_wide(self) -> bool:
        """See common/slices.py."""
        return max(self.head_dim, self.value_dim) > 256

    @property
    def head_width(self) -> int:
        """The power of two that holds a row of Q or K in a tuned kernel."""
        return 1 << (max(self.head_dim, 64) - 1).bit_length()

    @property
    def value_width(self) -> int:
        return 1 << (max(self.value_dim, 64) - 1).bit_length()

    @property
    def rest_width(self) -> int:
        """Q and K's columns beyond V's. On Hopper they have tiles of their own."""
        return self.head_dim - self.value_dim

    @property
    def has_bias(self) -> bool:
        return self.bias_layout != "none"

    @property
    def shifts_rows(self) -> bool:
        """Whether a row may be huge though it is not one-hot."""
        return self.adds_bias or self.alibi

    @property
    def as_packed(self) -> "Constants":
        return replace(self, packed=True)

    @property
    def for_redoing(self) -> "Constants":
        """Registers for more rows at a time would slow the calls that redo nothing."""
        return replace(self, tile_rows=16 * self.waves)

    @property
    def in_chunks(self) -> "Constants":
        """With over 32 elements to a lane, too few workgroups would be resident."""
        return replace(self, tile_rows=32 * self.chip.wave_size * self.waves // self.head_width)

    @property
    def for_one_row(self) -> "Constants":
        return replace(self, tile_rows=1)

    @property
    def part_rows(self) -> int:
        """A tensor's sides are powers of two, so a tile of 192 is three parts of 64."""
        return self.tile_rows & -self.tile_rows

    @property
    def for_a_part(self) -> "Constants":
        """Of a backward step on Hopper. Beside a wider dK, registers hold half of its scores."""
        return replace(self, tile_keys=self.tile_keys // 2 if self.rest_width else self.tile_keys)

    @property
    def transposed(self) -> "Constants":
        return replace(self, tile_rows=self.tile_keys, tile_keys=self.tile_rows)
