"""The self-test's dealings with the simulated GPU. Nothing else in the package knows of it.

On the simulator the self-test says so, and supplies what the simulator lacks. On a real GPU the
simulator gives the cost model's figures, to stand beside the measured ones. It is imported
only then, since a build can leave it out.
"""

import argparse
import contextlib
import ctypes
from collections.abc import Iterator, Mapping

from .probes import driver, pages, words

# The kernels of the probes run in Python there, and the simulator has no rare faults to wait for.
_ROUNDS = 8


def is_active() -> bool:
    try:
        return hasattr(ctypes.CDLL("libcuda.so.1"), "simgpu_counter")
    except OSError:
        return False


def model_for(name: str, capability: list[int]) -> str:
    """The simulator's profile of this GPU, or else of one of its generation."""
    from ..bench import simgpu

    with contextlib.suppress(argparse.ArgumentTypeError):
        return simgpu.card_named(name.removeprefix("Simulated "))[0]
    return "t4" if capability[0] < 8 else "a100" if capability[0] == 8 else "h100"


def environment_of_model(profile: str, variables: Mapping[str, str]) -> dict[str, str]:
    from ..bench import simgpu

    visible = {name: value for name, value in variables.items() if name != "CUDA_VISIBLE_DEVICES"}
    return simgpu.environment(f"card:{profile}", visible)


@contextlib.contextmanager
def supply(need: str | None) -> Iterator[None]:
    """Inside a check's process, supplies one of these. None stands for a real GPU.

    "calls": nothing, and large copies are skipped, which saves RAM.
    "data": copies that move their data, the probes' kernels, and the cost model's clock.
    "values": operators that compute, on the CPU, and stand-ins for Triton and Inductor.
    "addresses": as "data", and PyTorch's real launches, whose pointers are checked.
    "times": operators that are charged to the cost model.
    """
    if need is None:
        yield
        return
    from ..bench import simgpu
    from ..bench.simgpu import stand_ins

    simgpu.configure("data:real" if need in ("data", "values", "addresses") else "data:sparse")
    driver.clock = lambda: simgpu.counter("nanoseconds") / 1e9
    vars(words).update(launch=stand_ins.launch_probe_kernel)
    with contextlib.ExitStack() as modes:
        if need == "data":
            vars(pages).update(launch=stand_ins.launch_probe_kernel, ROUNDS=_ROUNDS)
        elif need == "addresses":
            simgpu.configure("launches:checked")
            from .jobs.addresses import support

            support.computed = stand_ins.launches_were_sound
        elif need == "values":
            from .jobs import mixers

            stand_ins.interpret_triton()
            mixers.compiler = stand_ins.compile_to_operators
            modes.enter_context(simgpu.numerics_if(True))
        elif need == "times":
            from ..bench.simgpu.costs import Costs

            simgpu.configure("schedule:clock")
            modes.enter_context(Costs())
        yield
