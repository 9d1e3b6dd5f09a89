"""Memory that is handed to other processes, or to NCCL."""

import ctypes
import functools
import os
from typing import Any

from ._library import say

_REGISTRATION_SWITCHES = (
    "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
    "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
)


def prepare(adapter: ctypes.CDLL) -> None:
    import torch

    make_shareable = adapter.pageweave_adapter_make_shareable
    make_shareable.restype = ctypes.c_char_p
    share = torch.UntypedStorage._share_cuda_

    @functools.wraps(share)
    def move_and_share(storage: torch.UntypedStorage) -> Any:
        if refusal := make_shareable(ctypes.c_void_p(storage._cdata)):
            raise RuntimeError(f"pageweave: {refusal.decode()}")
        return share(storage)

    torch.UntypedStorage._share_cuda_ = move_and_share  # type: ignore[assignment, method-assign]

    # A registration would outlive the mapping of free pages. PyTorch's expandable segments turn
    # this off for the same reason.
    for name in _REGISTRATION_SWITCHES:
        if os.environ.get(name, "0").lower() not in ("0", "n", "no", "f", "false"):
            os.environ[name] = "0"
            say(f"{name} is ignored; to register buffers with NCCL, put them in a MemPool")
