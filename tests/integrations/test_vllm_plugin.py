"""What needs no vLLM. `./run test-vllm` runs the tests of in_vllm/."""

import sys
from types import SimpleNamespace

import pytest

from torch_sdpa_rocm import integrations

REGISTRIES = (
    "vllm.v1.attention.backends.registry",
    "vllm.v1.attention.backends.mla.prefill.registry",
)
CLOSED = SimpleNamespace(AttentionBackendEnum=object(), MLAPrefillBackendEnum=object())


@pytest.mark.parametrize("module", [None, CLOSED], ids=["no_registry", "no_new_names"])
def test_an_older_vllm_still_starts(module, monkeypatch, caplog):
    for name in REGISTRIES:
        monkeypatch.setitem(sys.modules, name, module)
    integrations.vllm.register()
    assert "need vLLM 0.33, and are not registered" in caplog.text
