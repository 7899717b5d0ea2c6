"""`attention` on `DTensor`s that are sharded over the batch, the heads or both."""

__all__ = ["register"]


def register() -> None:
    """Registers the sharding rules, forward and backward. Calling it again changes nothing."""
    from ._sharding import install

    install()
