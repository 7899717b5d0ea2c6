"""FLOP counts for `FlopCounterMode`.

As for PyTorch's own attention, they go by shapes alone: masked and padded scores count too.
"""

import math
from functools import partial
from typing import Any

from torch.utils.flop_counter import register_flop_formula

from .schemas import BACKWARD_OF, PAGED, WITH_RESIDUAL, by_name


def _flops(operator: Any, *arguments: Any, out_shape: Any = None, **keywords: Any) -> int:
    """Tensors arrive as their shapes."""
    named = by_name(operator, arguments, **keywords)
    if operator is PAGED:
        query, value = named["query"], named["value_cache"]
        scores = math.prod(query[:-1]) * named["block_table"][1] * value[2]
        return int(2 * scores * (query[-1] + value[-1]))
    query, key, value = named["query"], named["key"], named["value"]
    if "cu_seqlens_q" in named:
        scores = query[0] * query[1] * min(named["max_seqlen_k"], key[0])
    else:
        scores = query[0] * query[1] * query[2] * key[2]
    if "wanted" not in named:
        return int(2 * scores * (query[-1] + value[-1]))
    of_query, of_key, of_value, of_bias, _ = named["wanted"]
    of_scores = of_query or of_key or of_bias
    return int(
        2 * scores * ((1 + of_query + of_key) * query[-1] + (of_value + of_scores) * value[-1])
    )


for _operator in (PAGED, *BACKWARD_OF, *BACKWARD_OF.values(), *WITH_RESIDUAL.values()):
    register_flop_formula(_operator.overloadpacket)(partial(_flops, _operator))
