"""Holds any transformers model on "sdpa_rocm" to itself on eager attention, as a tiny random one."""

import copy
from dataclasses import dataclass

import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import keystr, tree_leaves_with_path
from transformers.models.auto import modeling_auto

import torch_sdpa_rocm
from support.any_inputs import guesses
from support.tiny_configs import shrunk

TOLERANCE = 1e-4
NUDGES = 16
REFUSAL = "ValueError: sdpa_rocm: "
MOST_ELEMENTS = 36_000_000
# Whether widths shrink, and the count of layers. Some hybrids have no attention in their first two.
RECIPES = [(True, 2), (True, None), (False, 2), (False, None)]
MAPPINGS = [name for name in vars(modeling_auto) if name.endswith("MAPPING_NAMES")]
# One class for each model type: the bare model, if there is one.
CLASSES = {
    family: names if isinstance(names, str) else names[0]
    for mapping in sorted(MAPPINGS, key="MODEL_MAPPING_NAMES".__eq__)
    if mapping.startswith("MODEL_")
    for family, names in getattr(modeling_auto, mapping).items()
}


@dataclass(frozen=True)
class Outcome:
    verdict: str
    kind: str = ""  # text, vision, audio or multimodal
    reason: str = ""


class StockCalls(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.count += function is torch._C._nn.scaled_dot_product_attention
        return function(*arguments, **keywords or {})


@dataclass(frozen=True)
class Run:
    outputs: list
    gradients: torch.Tensor
    stock_calls: int
    directions: set  # of our operator's passes

    def distance(self, expected):
        """The largest relative one, among the outputs and the gradients."""
        pairs = zip(
            [*self.outputs, self.gradients], [*expected.outputs, expected.gradients], strict=True
        )
        gaps = [(ours - theirs).norm() / theirs.norm().clamp(min=1e-30) for ours, theirs in pairs]
        return float(torch.stack(gaps).max())


def _line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:240]


def _built(kind, config, implementation):
    torch.manual_seed(0)
    options = {"attn_implementation": implementation, "dtype": torch.float32}
    return kind._from_config(copy.deepcopy(config), **options).eval()


def _with_large_weights(model):
    """With the usual ones, attention is nearly uniform and adds little to the output."""
    for weight in filter(torch.is_floating_point, model.parameters()):
        if weight.squeeze().dim() > 1:
            inputs = weight[0].numel() if weight.dim() > 3 else weight.shape[-1]
            weight.data.normal_(std=max(inputs, 16) ** -0.5)
        elif weight.abs().lt(1e-3).all():  # such as a gate, or a layer's scale
            weight.data.normal_(std=0.1)
    return model


def _nudged(model, seed):
    """A copy whose weights are off in their last bits."""
    model = copy.deepcopy(model)
    torch.manual_seed(seed)
    for weight in filter(torch.is_floating_point, model.parameters()):
        weight.data.mul_(1 + torch.finfo().eps * torch.randn_like(weight))
    return model


def _run(model, inputs):
    torch.manual_seed(0)
    model.zero_grad()
    with torch_sdpa_rocm.record() as passes:
        with StockCalls() as stock:
            results = model(**inputs)
        outputs = []
        for path, tensor in tree_leaves_with_path(results):
            if torch.is_tensor(tensor) and tensor.requires_grad:
                is_decoded = "decoder_attention_mask" in inputs and "encoder" not in keystr(path)
                mask = inputs.get("decoder_attention_mask" if is_decoded else "attention_mask")
                is_padded = mask is not None and tensor.shape[:2] == mask.shape
                outputs.append((tensor[mask.bool()] if is_padded else tensor).flatten())
        together = torch.cat(outputs)
        together.backward(torch.arange(len(together)).sin())
    gradients = torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])
    directions = {run.direction for run in passes}
    return Run([output.detach() for output in outputs], gradients, stock.count, directions)


def _eager_run(model, side):
    """The first of the guessed batches that the model takes."""
    problem = ValueError("it takes no text, image or sound")
    torch.manual_seed(0)
    for kind, make in guesses(model, side):
        try:
            inputs = make()
            run = _run(model, inputs)
            if run.gradients.isfinite().all() and torch.cat(run.outputs).isfinite().all():
                return kind, inputs, run
            problem = ValueError("its results are not finite")
        except Exception as error:
            problem = error
    raise problem


def _judge(kind, config, eager, side):
    """Raises if the model does not run on eager attention."""
    sort, inputs, expected = _eager_run(eager, side)

    def run_on(implementation):
        model = _built(kind, config, implementation)
        model.load_state_dict(eager.state_dict())
        return _run(model, inputs)

    def on_sdpa():
        try:
            return run_on("sdpa")
        except Exception:
            return None

    try:
        found = run_on("sdpa_rocm")
        gap = found.distance(expected)
    except Exception as error:
        is_refusal = _line(error).startswith(REFUSAL)
        return Outcome(
            "refused, as by sdpa" if is_refusal and not on_sdpa() else "failed", sort, _line(error)
        )
    if found.stock_calls > expected.stock_calls:
        return Outcome("failed", sort, "some layers ran on stock SDPA")
    if not gap <= TOLERANCE:
        stock = on_sdpa()
        if stock and found.distance(stock) <= TOLERANCE:
            return Outcome("equal to sdpa, but not to eager", sort, f"off by {gap:.1e}")
        # Rounding can tip a ReLU or a max-pooling, and so move the gradients in a jump.
        noises = (_run(_nudged(eager, seed), inputs).distance(expected) for seed in range(NUDGES))
        is_noise = any(gap <= 4 * noise for noise in noises)
        return Outcome(
            "too sensitive to rounding" if is_noise else "failed", sort, f"off by {gap:.1e}"
        )
    if found.directions == {"forward", "backward"}:
        return Outcome("compared", sort)
    stock = on_sdpa()
    if stock and stock.stock_calls > expected.stock_calls and not found.directions:
        return Outcome("failed", sort, "our operator did not run")
    return Outcome("no attention to compare", sort)


def _at_load(kind, config):
    """The outcome if we refuse the model. It needs no inputs and no memory."""
    with torch.device("meta"):
        try:
            _built(kind, config, "sdpa_rocm")
            return None
        except Exception as error:
            reason = _line(error)
        try:
            _built(kind, config, "sdpa")
        except (ValueError, KeyError):
            if reason.startswith(REFUSAL):
                return Outcome("refused, as by sdpa", reason=reason)
    return Outcome("failed", reason=reason)


def compare(family):
    torch_sdpa_rocm.integrations.transformers.register()
    outcomes = []
    for recipe in RECIPES:
        try:
            kind = getattr(transformers, CLASSES[family])
            config = shrunk(transformers.AutoConfig.for_model(family), *recipe)
            with torch.device("meta"):
                outline = _built(kind, config, "eager")
            if refusal := _at_load(kind, config):
                return refusal
            size = sum(map(torch.numel, [*outline.parameters(), *outline.buffers()]))
            if size > MOST_ELEMENTS:
                raise MemoryError(f"{size} elements")
            eager = _with_large_weights(_built(kind, config, "eager"))
            outcome = _judge(kind, config, eager, "left")
            # Left padding has rows with no key, where eager attention averages all values. A
            # convolution or a pooling can carry those into live rows.
            if outcome.verdict.startswith("equal to sdpa"):
                outcome = _judge(kind, config, eager, "right")
        except Exception as error:
            outcome = Outcome("not run on eager", reason=_line(error))
        if outcome.verdict not in ("not run on eager", "no attention to compare"):
            return outcome
        outcomes.append(outcome)
    return max(outcomes, key=lambda outcome: bool(outcome.kind))
