"""Attention backends for vLLM: `--attention-backend SDPA_ROCM`, or `SDPA_ROCM_MLA`."""

import logging
from typing import Any

__all__ = ["register"]

# Each one's registry, its name there, and its class, which vLLM imports only if it is asked for.
_BACKENDS = (
    ("attention", "SDPA_ROCM", "_vllm_attention.SdpaRocmBackend"),
    ("attention", "SDPA_ROCM_MLA", "_vllm_mla.SdpaRocmMLABackend"),
    ("prefill", "SDPA_ROCM", "_vllm_mla_prefill.SdpaRocmPrefillBackend"),
)


def _registries() -> dict[str, Any]:
    from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    return {"attention": AttentionBackendEnum, "prefill": MLAPrefillBackendEnum}


def _unpickle(kind: str, name: str) -> Any:
    register()
    return _registries()[kind][name]


def register() -> None:
    """Adds the backends' names to vLLM, which calls this by itself. It selects none of them."""
    try:
        registries = _registries()
        add = {kind: registry.register for kind, registry in registries.items()}
    except (ImportError, AttributeError) as problem:
        # vLLM does not start if a plugin raises, even one that nobody asked for.
        logging.getLogger(__name__).warning(
            "sdpa_rocm: its attention backends need vLLM 0.33, and are not registered: %s", problem
        )
        return
    for kind, name, path in _BACKENDS:
        if name not in registries[kind].__members__:
            member = add[kind](name, f"{__package__}.{path}")
            # A spawned worker unpickles its configuration before it loads any plugin.
            member.__reduce_ex__ = lambda _, key=(kind, name): (_unpickle, key)
