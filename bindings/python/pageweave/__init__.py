"""A CUDA caching allocator for PyTorch that remaps pages and offloads to the host.

This runs at the start of every interpreter, so it imports its parts only when they are named.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import unsloth
    from ._account.snapshot import stats
    from ._activation import install
    from ._lean import lean
    from ._library import empty_host_cache
    from ._offload.checkpoints import checkpoint
    from ._offload.saving import offload_activations
    from ._trainer import TrainerCallback as TrainerCallback

__all__ = [
    "checkpoint",
    "empty_host_cache",
    "install",
    "lean",
    "offload_activations",
    "stats",
    "unsloth",
]

_HOMES = {
    "checkpoint": "_offload.checkpoints",
    "empty_host_cache": "_library",
    "install": "_activation",
    "lean": "_lean",
    "offload_activations": "_offload.saving",
    "stats": "_account.snapshot",
    # Not in __all__, since it needs transformers.
    "TrainerCallback": "_trainer",
}


def __getattr__(name: str) -> object:
    # The hook's own imports ask here first, and must not pay for importlib.
    if name not in (*_HOMES, "unsloth", "__version__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name == "unsloth":
        return import_module(".unsloth", __name__)
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
