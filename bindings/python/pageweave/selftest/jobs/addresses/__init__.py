"""Short programs that reach tensors under offload:all by other ways than PyTorch's operators.

Each module has the cases of one kind of fault.
"""

import gc
import importlib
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
        for case in importlib.import_module(f"{__name__}.{kind}").CASES:
            try:
                case(abilities)
                torch.cuda.synchronize()
            except Exception as error:
                name = case.__name__.replace("_", " ")
                raise WrongAnswerError(f"{name}: {cause_of(error)}") from error
            gc.collect()
    counters = _library.counters()
    return {
        "left_out": sorted(abilities.left_out),
        "lacked_host_pages": host_pages and not abilities.host_pages,
        "counters": counters["devices"][0] | counters["offload"],
    }
