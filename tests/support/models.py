"""Tiny transformers models, and checks that hold one on "sdpa_rocm" to itself on eager attention."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, DataCollatorWithFlattening

from torch_sdpa_rocm import integrations
from torch_sdpa_rocm._registration.schemas import BACKWARD_OF, WITH_RESIDUAL, by_name

IMPLEMENTATIONS = ("sdpa_rocm", "eager")
TINY = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
DECODERS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 5},
    "gemma2": GROUPED | {"sliding_window": 5, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 9},
    "gpt_oss": GROUPED | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
    "deepseek_v3": {"num_key_value_heads": 4, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12, "q_lora_rank": 8, "kv_lora_rank": 8},
    "llama4_text": GROUPED | {"attention_chunk_size": 4, "intermediate_size_mlp": 32, "num_local_experts": 2},
}  # fmt: skip


def tiny(family, kind=AutoModelForCausalLM, **options):
    integrations.transformers.register()
    config = AutoConfig.for_model(family, **TINY | DECODERS.get(family, {}) | options)
    return kind.from_config(config, attn_implementation="sdpa_rocm").eval()


def batch(side="right", lengths=(13, 4, 9)):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    if side == "left":
        mask = mask.flip(1)
    if side == "gaps":
        mask[:, 2], mask[:, -1] = 0, 1
    return {"input_ids": torch.randint(3, 99, mask.shape) * mask, "attention_mask": mask}


def flattened(lengths=(5, 9, 4), **options):
    documents = [{"input_ids": torch.randint(3, 98, [length]).tolist()} for length in lengths]
    inputs = DataCollatorWithFlattening(**{"return_flash_attn_kwargs": True} | options)(documents)
    return inputs, [torch.tensor([document["input_ids"]]) for document in documents]


class Calls(TorchDispatchMode):
    """The arguments of each forward call that are not None, and the shapes of all results."""

    def __init__(self):
        super().__init__()
        self.arguments, self.shapes = [], set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator in (*BACKWARD_OF, *WITH_RESIDUAL.values()):
            self.arguments.append(
                {k: v for k, v in by_name(operator, arguments).items() if v is not None}
            )
        result = operator(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.shapes.add(tuple(result.shape))
        return result


@contextlib.contextmanager
def running_on(model, implementation):
    # T5's stacks hold copies of the configuration.
    for module in model.modules():
        if hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation(implementation)
    with Calls() as calls:
        yield calls
    assert bool(calls.arguments) == (implementation == "sdpa_rocm")


def assert_near(found, expected, tolerance=1e-4):
    assert (found - expected).float().norm() <= tolerance * expected.float().norm()


def with_gradients(model, output):
    """The output, and the parameters' gradients for a loss on it."""
    model.zero_grad()
    slopes = torch.linspace(-1, 1, output.numel(), device=output.device).sin()
    (output * slopes.view_as(output)).sum().backward()
    grads = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return output.detach(), torch.cat(grads)


def check_training(model, live=None, tolerance=1e-4, **inputs):
    """Compares the outputs at the `live` positions, and the gradients of a loss on those."""
    live = inputs["attention_mask"].bool() if live is None else live
    outcomes = []
    for implementation in IMPLEMENTATIONS:
        with running_on(model, implementation) as calls:
            output = model(**inputs)[0][live]
        outcomes.append((*with_gradients(model, output), calls))
    for found, expected in zip(outcomes[0][:2], outcomes[1][:2], strict=True):
        assert_near(found, expected, tolerance)
    return outcomes[0][2]


def check_generation(model, tokens=6, tolerance=1e-4, **inputs):
    outcomes = []
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
    for implementation in IMPLEMENTATIONS:
        with running_on(model, implementation) as calls:
            result = model.generate(**inputs, **options)
        outcomes.append((result.sequences, torch.stack(result.logits), calls))
    (found, logits, calls), (expected, expected_logits, _) = outcomes
    assert torch.equal(found, expected)
    assert (logits - expected_logits).norm() <= tolerance * expected_logits.norm()
    return calls
