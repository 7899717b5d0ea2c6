"""The entry point, in processes of their own, as vLLM's are."""

import pickle

from vllm.config import AttentionConfig
from vllm.plugins import load_general_plugins

from support.processes import run_python


def test_loading_adds_names_and_neither_selects_nor_imports_a_backend():
    result = run_python("""
        import sys
        from vllm.config import AttentionConfig
        from vllm.plugins import load_general_plugins
        from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backends

        before = {backend.name: backend.is_overridden() for backend in Backends}
        load_general_plugins()
        sys.modules["torch_sdpa_rocm"].integrations.vllm.register()
        assert all(Backends[name].is_overridden() == was for name, was in before.items())
        assert AttentionConfig().backend is None and AttentionConfig().mla_prefill_backend is None
        print([backend.name for backend in Backends if backend.name not in before])
        print([name for name in sys.modules if "._vllm" in name and "sdpa" in name])
    """)
    assert result.stdout.endswith("['SDPA_ROCM', 'SDPA_ROCM_MLA']\n[]\n"), result.stderr


def test_a_spawned_process_reads_the_choice_before_it_loads_plugins():
    load_general_plugins()
    config = AttentionConfig(backend="SDPA_ROCM_MLA", mla_prefill_backend="SDPA_ROCM")
    result = run_python(f"""
        import pickle
        config = pickle.loads({pickle.dumps(config)!r})
        print(config.backend.name, config.mla_prefill_backend.name)
    """)
    assert result.stdout.endswith("SDPA_ROCM_MLA SDPA_ROCM\n"), result.stderr
