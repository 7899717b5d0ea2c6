"""Graph capture on the CPU: a replay runs the same operators on the same memory, and no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Graph(TorchDispatchMode):
    """It records while it is entered. As on a GPU, the host may not read a tensor then."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
        if operator is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        assert not waits, f"{operator} would wait for the GPU"
        results = operator(*arguments, **keywords or {})
        self.calls.append((operator, arguments, keywords or {}, results))
        return results

    @torch.inference_mode()
    def replay(self):
        self.replays += 1
        for operator, arguments, keywords, results in self.calls:
            again = operator(*arguments, **keywords)
            for old, new in zip(tree_leaves(results), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
