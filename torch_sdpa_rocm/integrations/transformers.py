"""`attn_implementation="sdpa_rocm"` for Hugging Face transformers."""

__all__ = ["register"]


def register() -> None:
    """Makes `attn_implementation="sdpa_rocm"` available. Calling it again changes nothing."""
    try:
        import transformers  # noqa: F401
    except ImportError as error:
        raise ImportError(
            "sdpa_rocm: this integration needs transformers; install it with "
            "`pip install 'torch_sdpa_rocm[transformers]'`"
        ) from error
    from ._transformers_models import install

    install()
