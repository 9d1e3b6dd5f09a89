"""Whether PyTorch works on this GPU, and whether pageweave can become its allocator."""

import re
import sys
from typing import Any

from ... import _adapter
from ...doctor import traps
from ..problems import WrongAnswerError, cause_of, require


def pytorch(capability: list[int] | None) -> dict[str, Any]:
    """Without a capability there is no GPU, and only the build is looked at."""
    import torch

    require(torch.version.cuda, "this torch is built for the CPU only, and not for CUDA")
    architectures = re.findall(r"(?:sm|compute)_\d+", torch._C._cuda_getArchFlags() or "")
    fix = capability and traps.of_kernels(tuple(capability), architectures)
    if capability:
        try:
            torch.ones(8, device="cuda").add_(1).cpu()
        except RuntimeError as error:
            lack = f"this torch has no kernels for this GPU. To fix that: {fix}"
            raise WrongAnswerError(lack.rstrip(".") if fix else cause_of(error)) from error
    return {"cuda": re.sub(r"[^\d.]", "", str(torch.version.cuda)), "has_kernels": not fix}


def adapter() -> None:
    """Compiles the C++ parts if the wheel has none for this PyTorch, so that no job has to."""
    require(
        "pageweave._hook" in sys.modules,
        "the start-up hook did not run; install pageweave with pip into this environment",
    )
    for unit in ("adapter", "offload"):
        _adapter.load(unit)
