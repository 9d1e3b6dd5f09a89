"""Tensors that are sent to other processes."""

import ctypes
import os
import pickle
import resource
import subprocess
import sys

import pytest
import torch
from torch.multiprocessing.reductions import reduce_tensor

import pageweave
from harness import MIB, OURS, block, in_child

REAL_COPIES = "data:real"


def double_and_return(inbox, outbox):
    for tensor in iter(inbox.get, None):
        tensor.copy_(tensor.cpu() * 2)
        torch.cuda.synchronize()
        del tensor
        outbox.put(torch.cuda.get_allocator_backend())


class Receiver:
    def __enter__(self):
        spawning = torch.multiprocessing.get_context("spawn")
        self.inbox, self.outbox = spawning.SimpleQueue(), spawning.Queue()
        self.child = spawning.Process(target=double_and_return, args=(self.inbox, self.outbox))
        self.child.start()
        return self

    def double(self, tensor):
        self.inbox.put(tensor)
        assert self.outbox.get(timeout=200) == "pageweave"

    def __exit__(self, *_):
        self.inbox.put(None)
        self.child.join()
        assert self.child.exitcode == 0


@pytest.mark.card
@pytest.mark.parametrize("conf", [OURS, f"{OURS},vmm:off"])
@in_child(card=REAL_COPIES, fresh=True)
def test_a_tensor_is_shared_where_it_lies(conf):
    spaced = [block(12 * MIB) for _ in range(4)]
    del spaced[::2]
    tensors = [torch.arange(count).cuda() for count in (3 * MIB, 100, 100, MIB // 4)]
    assert pageweave.stats()["devices"][0]["stitched_blocks"] == (conf == OURS)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = tensors[0].clone()
    views = [torch.from_dlpack(each) for each in tensors]
    reserved = torch.cuda.max_memory_reserved()
    with Receiver() as receiver:
        for tensor, view in zip(tensors, views, strict=True):
            receiver.double(tensor[5:])
            assert tensor.data_ptr() == view.data_ptr()
            assert view.cpu()[[4, 5, -1]].tolist() == [4, 10, 2 * (len(view) - 1)]
        graph.replay()
        torch.cuda.synchronize()
        receiver.double(captured)
    assert captured[5].item() == 20
    assert torch.cuda.max_memory_reserved() == reserved


@in_child(card="memory:1G", fresh=True)
def test_most_of_the_card_is_shared_with_few_files_and_comes_back_when_needed():
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    rebuild, arguments = reduce_tensor(block(800 * MIB))
    received = rebuild(*arguments)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        block(800 * MIB)
    del received
    block(800 * MIB)


RECEIVE = """
import pickle, sys, torch
rebuild, arguments = pickle.load(sys.stdin.buffer)
tensor = rebuild(*arguments)
print(torch.cuda.get_allocator_backend(), *tensor.cpu()[[0, -1]].tolist())
"""


@pytest.mark.since(2, 5)
@pytest.mark.parametrize("conf", [OURS, f"{OURS},vmm:off"])
@in_child(card=REAL_COPIES, fresh=True)
def test_a_receiver_may_use_pytorchs_allocator(conf):
    # PyTorch takes the descriptors as a debugger would, which Yama allows only by invitation.
    ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1))
    tensors = [block(MIB), torch.arange(7, MIB).cuda()]
    done = subprocess.run(
        [sys.executable, "-c", RECEIVE],
        input=pickle.dumps(reduce_tensor(tensors[1])),
        env=dict(os.environ, PYTORCH_CUDA_ALLOC_CONF="backend:native"),
        capture_output=True,
    )
    assert done.stdout.decode().split() == ["native", "7", str(MIB - 1)], done.stderr.decode()


@pytest.mark.parametrize(
    ("conf", "card", "cure"),
    [(f"{OURS},overflow:1G", "memory:256M", "tensor.cpu"), (OURS, "exports:off", "vmm:off")],
)
@in_child()
def test_what_cannot_be_shared_is_refused_with_a_cure(conf, card, cure):
    tensor = block(512 * MIB)
    with pytest.raises(RuntimeError, match=cure):
        reduce_tensor(tensor)
