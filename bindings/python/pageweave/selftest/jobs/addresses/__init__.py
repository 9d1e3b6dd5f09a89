"""Short programs that reach tensors under offload:all by other ways than PyTorch's operators.

Each module is about one kind of fault. Its public functions are the cases, and run in their order.
"""

import gc
import importlib
import inspect
from typing import Any

import torch

from .... import _library
from ...probes import driver
from ...problems import WrongAnswerError, cause_of
from ..comparison import require_pageweave
from .support import Abilities


def run(kinds: list[str], triton: bool, host_pages: bool) -> dict[str, Any]:
    """`triton` says whether it supports this GPU, and `host_pages` whether the option is on."""
    require_pageweave()
    driver.start()
    abilities = Abilities(triton, host_pages)
    for kind in kinds:
        module = importlib.import_module(f"{__name__}.{kind}")
        for name, case in list(vars(module).items()):
            if name.startswith("_") or inspect.getmodule(case) is not module:
                continue
            try:
                case(abilities)
                torch.cuda.synchronize()
            except Exception as error:
                raise WrongAnswerError(f"{name.replace('_', ' ')}: {cause_of(error)}") from error
            gc.collect()
    counters = _library.counters()
    return {
        "left_out": sorted(abilities.left_out),
        "lacked_host_pages": host_pages and not abilities.host_pages,
        "counters": counters["devices"][0] | counters["offload"],
    }
