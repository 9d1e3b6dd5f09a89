"""A script on the simulator ends cleanly, though PyTorch's threads still hold its last task."""

import pytest

from harness import NATIVE, python

# The script tries until a worker is left to drop the object, which then takes long.
ENDS_WITH_WORK = """
import os, sys, threading, time
import simgpu, torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

class SlowToDrop(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))

    def __del__(self):
        if threading.get_native_id() != os.getpid():
            end = time.thread_time() + 0.2
            while time.thread_time() < end:
                pass
            print("dropped by a worker")
        else:
            dropped_here.append(True)

def backward():
    with SlowToDrop():
        leaf.sum().backward()

def all_reduce():
    tensor = torch.ones(4)
    tensor.held = SlowToDrop()
    dist.all_reduce(tensor)

leaf, work = torch.ones(4, device="cuda", requires_grad=True), globals()[sys.argv[1]]
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
# On one core, the thread that is woken by the end of the work often runs first.
for thread in os.listdir("/proc/self/task"):
    os.sched_setaffinity(int(thread), [min(os.sched_getaffinity(0))])
for _ in range(100_000):
    dropped_here = []
    work()
    if not dropped_here:
        break
"""


@pytest.mark.parametrize("work", ["backward", "all_reduce"])
def test_the_exit_waits_for_a_worker_that_still_holds_a_python_object(work):
    assert python("-c", ENDS_WITH_WORK, work, conf=NATIVE).stdout == "dropped by a worker\n"


def test_a_thread_that_never_rests_does_not_prevent_the_exit():
    script = """
import hashlib, threading, simgpu
simgpu.shutdown._PATIENCE_SECONDS = 0.1
for_ever = ("sha256", b"", b"", 2**31 - 1)
threading.Thread(target=hashlib.pbkdf2_hmac, args=for_ever, daemon=True).start()
print("ended")
"""
    assert python("-c", script, conf=NATIVE).stdout == "ended\n"
