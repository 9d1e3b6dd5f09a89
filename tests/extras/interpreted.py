"""Real numerics for Triton's kernels, through its own interpreter."""

import torch

SETTINGS = {"numerics": True, "TRITON_INTERPRET": "1"}


def write_back_only_changes():
    """The interpreter also writes back what a kernel only read, which would race with a copy."""
    from triton.runtime.interpreter import GridExecutor

    def write_back(_, args, host_args, kwargs, host_kwargs):
        pairs = zip([*args, *kwargs.values()], [*host_args, *host_kwargs.values()], strict=True)
        for on_card, on_host in pairs:
            if torch.is_tensor(on_card) and not torch.equal(on_card.cpu(), on_host):
                on_card.data.copy_(on_host.data)

    GridExecutor._restore_args_dev = write_back
