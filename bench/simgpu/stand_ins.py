"""What stands in for compiled kernels, which cannot run on the simulator, in the self-test."""

import ctypes
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

from .control import Access, counter, driver, hazard

# Some versions of PyTorch leave this set while the modes are disabled.
_NO_MODE = {"_is_in_non_infra_torch_dispatch_mode": False}


def launch_probe_kernel(
    name: str, threads: int, stream: int, *arguments: int, overlapping: bool = False
) -> None:
    """Does on the host what the kernel `advance` of the probes does. It counts one mismatch for a
    launch, however many words are wrong."""
    if name != "advance":
        raise ValueError(f"nothing stands in for the kernel {name}")
    words, value, mismatches = arguments
    size = 4 * threads
    accesses = (Access * 2)(Access(words, size, True), Access(mismatches, 4, True))
    if driver().simgpu_kernel(name.encode(), 0, stream, accesses, len(accesses)):
        raise RuntimeError(hazard())
    if ctypes.string_at(words, size) != value.to_bytes(4, "little") * threads:
        ctypes.c_uint32.from_address(mismatches).value += 1
    ctypes.memmove(words, (value + 1).to_bytes(4, "little") * threads, size)


def launches_were_sound(result: Any, expected: int) -> bool:
    """In place of comparing a kernel's result, which is not computed under `launches:checked`."""
    result.cpu()
    return counter("launches_checked") > 0 and not hazard()


def interpret_triton() -> None:
    """Triton's own interpreter then runs the kernels that are defined later. It needs numpy."""
    os.environ["TRITON_INTERPRET"] = "1"


def compile_to_operators(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` for use under real numerics: the forward and backward graphs are traced as
    usual, and then run as operators instead of going to Inductor."""
    import torch
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
    from torch.utils import _python_dispatch
    from torch.utils._python_dispatch import _disable_current_modes

    from .numerics import RealNumerics

    def with_numerics(graph: Any, _: object) -> Any:
        def run(*arguments: Any) -> Any:
            with _disable_current_modes(), RealNumerics():
                return graph(*arguments)

        return make_boxed_func(run)

    compiled = torch.compile(
        function, backend=aot_autograd(fw_compiler=with_numerics), fullgraph=True, dynamic=True
    )

    def call(*arguments: Any) -> Any:
        # Dynamo compiles nothing while a dispatch mode is active.
        with _disable_current_modes(), mock.patch.dict(vars(_python_dispatch), _NO_MODE):
            return compiled(*arguments)

    return call
