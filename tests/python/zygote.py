"""A process that has imported PyTorch and transformers, and forks a child for each call.

It has not touched CUDA, so each child can still choose its allocator and its simulated card, as a
notebook can. That saves several seconds a test.
"""

import ctypes
import gc
import json
import os
import sys
import warnings
from pathlib import Path


def preload():
    # PyTorch's usual check starts the driver, after which a fork cannot use it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    import pytest  # noqa: F401
    from transformers import Trainer  # noqa: F401

    from workloads import finetune, hubert, t5  # noqa: F401

    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]


def become_child(order):
    import harness
    import simgpu

    for stream, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(order[name], os.O_WRONLY), stream)
    os.chdir(order["cwd"])
    if simgpu.is_active():
        simgpu.configure(order["variables"]["SIMGPU"])
    for name in ("SIMGPU", "PAGEWEAVE_CONF", "PYTORCH_CUDA_ALLOC_CONF", "EXTENSION"):
        if name in order["variables"]:
            os.environ[name] = order["variables"][name]
    harness.serve(Path(order["request"]))


def main():
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    gc.disable()
    preload()
    # Or each child's collections, and its exit, would copy and walk all that was imported.
    gc.freeze()
    gc.enable()
    # Python's default, in place of that of sitecustomize.py, since the heap now counts as empty.
    gc.set_threshold(*gc.get_threshold()[:2], 10)
    # Some optional packages start the driver as they are imported.
    trial = os.fork()
    if not trial:
        os._exit(bool(ctypes.CDLL("libcuda.so.1").cuInit(0)))
    print(int(not os.waitpid(trial, 0)[1]), file=replies)
    warnings.filterwarnings("ignore", ".*multi-threaded, use of fork")
    for line in sys.stdin:
        child = os.fork()
        if not child:
            replies.close()
            return become_child(json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=replies)
    return None


if __name__ == "__main__":
    main()
