"""Narrows Hopper's matrix products to the columns that a head has.

Triton's tensors are a power of two wide, but `wgmma` takes any multiple of 8. Its results lie in
registers in the order of their columns, so a narrower one is the same with fewer registers. The
spare columns then keep what they held, and nothing stores them.
"""

import re

from ..kernels.constants import Constants


def is_narrowed(C: Constants) -> bool:
    """With more than four warps, each four form a part of the columns."""
    return C.waves == 4 and 64 < C.value_dim < C.value_width


def with_narrow_products(ptx: str, C: Constants) -> str:
    """Those as wide as a head read their right operand transposed: the last flag."""
    wide = rf"(wgmma\.mma_async\S+\.m64n){C.value_width}(k16\S+ \{{)([^}}]+)(\}}[^;]+, 1;)"

    def narrow(found: re.Match[str]) -> str:
        kept = found[3].split(",")[: C.value_dim // 2]
        return f"{found[1]}{C.value_dim}{found[2]}{','.join(kept)}{found[4]}"

    narrowed, count = re.subn(wide, narrow, ptx)
    if not count:
        raise RuntimeError(f"sdpa_rocm: found no product to narrow in {C.name}")
    return narrowed
