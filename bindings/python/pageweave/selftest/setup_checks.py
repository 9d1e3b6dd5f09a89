"""The checks on which all others rest: the GPU, PyTorch and the adapter."""

import ctypes

from .machine import (
    BUSY,
    COMPILING_SECONDS,
    JOB_SECONDS,
    NEEDED_BYTES,
    Machine,
    failure,
    failure_without_pageweave,
)
from .outcomes import Outcome, Status

_NO_DRIVER = "Install NVIDIA's driver, 470 or newer. In Colab or Kaggle, turn a GPU on."
_NO_GPU = "Look at nvidia-smi and CUDA_VISIBLE_DEVICES. The driver must be 470 or newer."
_NO_TORCH = "Install a CUDA build of torch that supports this GPU; `pageweave doctor` says more."


def gpu(machine: Machine) -> Outcome:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Outcome(
            Status.FAILED, "there is no GPU: no NVIDIA driver was found", advice=_NO_DRIVER
        )
    reply = machine.probe("driver:identity", "calls")
    if reply.timed_out:
        return failure(reply, _NO_GPU)
    if "out of memory" in reply.problem:
        return Outcome(Status.NOT_RUN, f"the GPU is full: {reply.problem}", advice=BUSY)
    if problem := reply.problem or reply.answer.get("refused"):
        return Outcome(Status.FAILED, f"there is no usable GPU: {problem}", advice=_NO_GPU)
    machine.gpu = reply.answer
    if (free := machine.gpu["free_bytes"]) < NEEDED_BYTES:
        lack = f"the GPU has {free >> 20} MiB free, and the checks need {NEEDED_BYTES >> 20} MiB"
        return Outcome(Status.NOT_RUN, lack, advice=BUSY)
    return Outcome(
        Status.PASSED, "{}, sm_{}{}".format(machine.gpu["name"], *machine.gpu["capability"])
    )


def pytorch(machine: Machine) -> Outcome:
    if not machine.versions["torch"]:
        return Outcome(Status.FAILED, "torch is not installed", advice=_NO_TORCH)
    has_room = machine.gpu.get("free_bytes", 0) >= NEEDED_BYTES
    capability = machine.gpu["capability"] if has_room else None
    reply = machine.ask("jobs.installation:pytorch", "calls", JOB_SECONDS, capability=capability)
    if reply.problem:
        return failure_without_pageweave(reply, _NO_TORCH)
    machine.versions["torch_cuda"] = reply.answer["cuda"]
    detail = f"torch {machine.versions['torch']}, built for CUDA {reply.answer['cuda']}"
    if not capability:
        detail += "; not tried on a GPU"
    elif machine.simulated and not reply.answer["has_kernels"]:
        detail += "; it has no kernels for a real GPU of this kind"
    return Outcome(Status.PASSED, detail)


def adapter(machine: Machine) -> Outcome:
    reply = machine.ask("jobs.installation:adapter", "calls", COMPILING_SECONDS)
    if reply.problem:
        return failure(reply, "pageweave needs torch 2.3 or newer, and g++ or the release wheel.")
    return Outcome(Status.PASSED)
