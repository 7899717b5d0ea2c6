"""transformers' model classes as tiny random models: "sdpa_rocm" against eager attention."""

import warnings
from collections import Counter
from functools import partial

import pytest
from huggingface_hub import constants
from transformers import AttentionInterface

from support.any_model import CLASSES, compare
from torch_sdpa_rocm import integrations

# So that the sweep cannot pass by building nothing. They count the classes of transformers 5.27.
FEWEST_COMPARED = {"text": 207, "vision": 60, "audio": 30, "multimodal": 45}
HANDFUL = {
    "mixtral": "text",
    "modernbert": "text",
    "bart": "text",
    "vit": "vision",
    "data2vec-vision": "vision",
    "whisper": "audio",
    "wav2vec2": "audio",
    "clip": "multimodal",
    "llava": "multimodal",
}


def pytest_generate_tests(metafunc):
    if "every_class" in metafunc.fixturenames:
        is_full = metafunc.config.getoption("full")
        metafunc.parametrize("every_class", [is_full], ids=["all" if is_full else "a_handful"])


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """Some default configurations name a backbone on the hub."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def summary(outcomes):
    counts = Counter(outcome.kind for outcome in outcomes.values() if outcome.verdict == "compared")
    lines = [f"compared: {dict(counts)}"]
    for verdict in sorted({outcome.verdict for outcome in outcomes.values()} - {"compared"}):
        names = [name for name, outcome in outcomes.items() if outcome.verdict == verdict]
        lines.append(f"{verdict} ({len(names)}): {', '.join(names)}")
    return counts, "\n".join(lines)


def test_outputs_and_gradients_match_eager_attention(every_class):
    outcomes = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the models' own, about their odd sizes
        for family in sorted(CLASSES) if every_class else HANDFUL:
            outcomes[family] = compare(family)
            print(family, outcomes[family])
    counts, text = summary(outcomes)
    if counts.total() < len(outcomes):
        warnings.warn(f"Not every class was compared; -s gives the reasons.\n{text}", stacklevel=1)
    assert not {name: o.reason for name, o in outcomes.items() if o.verdict == "failed"}
    assert {name: outcomes[name].kind for name in HANDFUL} == HANDFUL
    assert {outcomes[name].verdict for name in HANDFUL} == {"compared"}
    assert not every_class or counts >= Counter(FEWEST_COMPARED), counts


def without_the_mask(attend, module, query, key, value, mask, **keywords):
    return attend(module, query, key, value, None, **keywords)


def without_a_gradient(attend, module, query, *rest, **keywords):
    return attend(module, query.detach() + 0 * query, *rest, **keywords)


def on_stock_sdpa(attend, module, query, key, value, mask, **keywords):
    return AttentionInterface()["sdpa"](module, query, key, value, mask, **keywords)


def refusing(attend, *arguments, **keywords):
    raise ValueError("sdpa_rocm: refused")


@pytest.mark.parametrize(
    ("family", "fault", "reason"),
    [
        ("mixtral", without_the_mask, "off by"),
        ("wav2vec2", without_the_mask, "off by"),
        ("llava", without_the_mask, "off by"),
        ("vit", without_a_gradient, "off by"),
        ("vit", on_stock_sdpa, "stock SDPA"),
        ("vit", refusing, "refused"),
    ],
)
def test_a_planted_fault_fails(monkeypatch, family, fault, reason):
    integrations.transformers.register()
    attend = AttentionInterface()["sdpa_rocm"]
    faulty = partial(fault, attend)
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa_rocm", faulty)
    outcome = compare(family)
    assert outcome.verdict == "failed" and reason in outcome.reason, outcome
