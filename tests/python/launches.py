"""Planting a bad pointer in a real launch, for the tests of the simulator's check."""

import ctypes
import mmap
import os
import re

import pytest
import torch

import simgpu
from harness import MIB, call

SIDE = 256
BYTES = SIDE * SIDE * 4


def matrix():
    return torch.empty(SIDE, SIDE, device="cuda")


def matrix_at(address):
    device = torch.device("cuda", 0)
    storage = torch._C._construct_storage_from_data_pointer(address, device, BYTES)
    return torch.empty(0, device=device).set_(storage, 0, (SIDE, SIDE))


def pinned():
    return torch.zeros(SIDE, SIDE).pin_memory()


def unmapped(launch):
    address, size = ctypes.c_size_t(), ctypes.c_size_t
    reserve = ctypes.CDLL(None).cuMemAddressReserve
    assert not reserve(ctypes.byref(address), size(4 * MIB), size(0), size(0), size(0))
    launch(matrix_at(address.value + 2 * MIB))


def placeholder(launch):
    map_memory = ctypes.CDLL(None).mmap
    map_memory.restype, size = ctypes.c_size_t, ctypes.c_size_t
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    launch(matrix_at(map_memory(None, size(2 * BYTES), 0, flags, -1, size(0)) + BYTES))


def freed(launch):
    # The middle of a block, and too far in for the launch's own results to take its place.
    address = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda").data_ptr()
    launch(matrix_at(address + 48 * MIB))


def filled_on_another_stream(launch, waits=False):
    operand, source, side = matrix(), pinned(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        operand.copy_(source, non_blocking=True)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    launch(operand)


def overwritten_on_another_stream(launch, waits=False):
    operand, source, side = matrix(), pinned(), torch.cuda.Stream()
    launch(operand)
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        operand.copy_(source, non_blocking=True)


def reused_without_record_stream(launch, waits=False):
    operand, side = matrix(), torch.cuda.Stream()
    address = operand.data_ptr()
    with torch.cuda.stream(side):
        launch(operand)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    del operand
    successor = matrix()
    assert successor.data_ptr() == address
    successor.fill_(1)


def shared_by_two_streams(launch):
    operand, target, side = matrix(), pinned(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    launch(operand)
    with torch.cuda.stream(side):
        operand.sum()
        target.copy_(operand, non_blocking=True)


RACES = (filled_on_another_stream, overwritten_on_another_stream, reused_without_record_stream)
FAULTS = {
    unmapped: "cannot reach",
    placeholder: "cannot reach",
    freed: "no live block",
    filled_on_another_stream: "without waiting for a copy to the device",
    overwritten_on_another_stream: "race: a copy to the device writes",
    reused_without_record_stream: "was reused",
}


def warmed_up(route):
    launch = route()
    launch(matrix())
    torch.cuda.synchronize()
    return launch


def run_correctly(route):
    launch = warmed_up(route)
    before = simgpu.counter("launches_checked")
    launch(matrix())
    assert simgpu.counter("launches_checked") > before
    for race in RACES:
        torch.cuda.synchronize()
        race(launch, waits=True)
    shared_by_two_streams(launch)
    torch.cuda.synchronize()
    assert not simgpu.counter("launches_unread")


def _plant(route, fault):
    launch = warmed_up(route)
    try:
        fault(launch)
    finally:
        # After a hazard every call fails, and PyTorch could not even free its tensors.
        if simgpu.hazard():
            os._exit(1)


def hazard_of(route, fault, **settings):
    """As the child printed it, since some libraries end the process at the first error."""
    with pytest.raises(AssertionError, match="simgpu: hazard: ") as failure:
        call(_plant, route, fault, **settings)
    return re.search("simgpu: hazard: (.*)", str(failure.value))[1]
