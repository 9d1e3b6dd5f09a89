"""What a PyTorch job keeps in RAM, and what it sees of the disk."""

import gc
import os
import tempfile
from pathlib import Path

import pytest
import torch

import pageweave
import simgpu
import small_llama
import test_paging_models
from harness import MIB, NATIVE, OURS, REAL_GPU, call, in_child, python
from paging import ALL, noise, squeeze

STATE = 192 * MIB


@pytest.fixture
def folder():
    """The usual temporary folder may be in RAM."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as made:
        yield made
        assert not os.listdir(made)


def private_bytes(process="self"):
    lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("Private_Dirty"))


def paged_state():
    torch.ones(20 * MIB, dtype=torch.uint8, device="cuda")
    before = private_bytes()
    weights = [torch.ones(MIB, device="cuda") for _ in range(STATE // (4 * MIB))]
    torch.cuda.synchronize()
    assert private_bytes() - before > STATE / 2
    return before, weights


hosts = pytest.mark.parametrize("conf", [ALL, f"{ALL},pinned_limit:0"], ids=["pinned", "pageable"])


@hosts
@in_child(numerics=True)
def test_a_model_that_is_dropped_leaves_little_in_ram(conf):
    before, weights = paged_state()
    del weights
    gc.collect()
    torch.cuda.empty_cache()
    assert private_bytes() - before < STATE / 10


@hosts
@in_child(numerics=True)
def test_a_forked_worker_holds_none_of_it(conf):
    _, weights = paged_state()
    reader, writer = os.pipe()
    if not (worker := os.fork()):
        os.read(reader, 1)
        os._exit(0)
    for each in 2 * weights:
        each.add_(1)
    held = private_bytes(worker)
    os.write(writer, b"x")
    assert os.waitpid(worker, 0)[1] == 0
    assert held < STATE / 10


def capture_beside_a_frozen_model():
    weights = [noise(MIB, seed).cuda() for seed in range(128)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sum(each.sum() for each in weights[:30])
    graph.replay()
    return pageweave.stats()["devices"][0]["host_page_bytes"]


@pytest.mark.card
def test_copies_make_way_for_the_host_pages_of_a_graph(folder):
    conf = f"{ALL},host_limit:64M,disk:{folder}"
    assert call(capture_beside_a_frozen_model, conf=conf, card="card:t4")[0] > 4 * MIB


def generates():
    model = test_paging_models.llama().eval().cuda()
    prompt = small_llama.tokens(0, 8)[None].cuda()
    return model.generate(prompt, max_new_tokens=4, do_sample=False, pad_token_id=0).tolist()


def run_models():
    names = (
        "lora_with_changing_lengths_accumulation_and_evaluation",
        "fused_adamw_with_tied_weights",
    )
    return test_paging_models.run_cases(names), generates()


def run_models_and_count():
    return run_models(), pageweave.stats()["offload"]


@pytest.mark.card
def test_models_give_the_same_bits_with_ram_for_a_fifth_of_their_weights(folder):
    conf = f"{ALL},host_limit:10M,disk:{folder}"
    (found, counted), notices = call(run_models_and_count, conf=conf, numerics=True)
    assert found == call(run_models, conf=NATIVE, numerics=True)[0]
    assert counted["bytes_from_disk"] > 200 * MIB
    assert counted["peak_pinned_bytes"] + counted["peak_pageable_bytes"] <= 10 * MIB
    assert not notices


def meet_fault(fault):
    tensor = noise(4 * MIB).cuda()
    if "write" not in fault:
        squeeze()
    simgpu.configure(f"disk_fault:{fault}")
    with pytest.raises(RuntimeError) as error:
        tensor.sum() if "write" not in fault else torch.empty(22 * MIB, dtype=torch.uint8).cuda()
    simgpu.configure("disk_fault:off")
    squeeze()
    assert torch.equal(tensor.cpu(), noise(4 * MIB))
    return str(error.value)


def run_with_checked_launches():
    test_paging_models.run_cases(["fused_adamw_with_tied_weights"])
    return simgpu.counter("launches_checked"), simgpu.counter("bytes_from_disk")


if not REAL_GPU:

    @pytest.mark.parametrize("fault", ["write_error", "read_error", "short_read", "changed"])
    def test_a_fault_of_the_disk_is_an_error_and_the_job_can_go_on(fault, folder):
        message, _ = call(
            meet_fault, fault, conf=f"{ALL},host_limit:0,disk:{folder}", numerics=True
        )
        assert folder in message
        assert "out of memory" not in message

    def test_pytorchs_own_kernels_get_valid_pointers(folder):
        conf = f"{ALL},host_limit:10M,disk:{folder}"
        (checked, read), _ = call(run_with_checked_launches, conf=conf, card="card:t4")
        assert checked > 300
        assert read > 100 * MIB


@pytest.mark.once
@pytest.mark.parametrize(("named", "words"), [("/no/such/folder", "exist"), ("/dev/shm", "RAM")])
def test_a_folder_that_will_not_do_is_refused_at_the_import(named, words):
    done = python("-c", "import torch", conf=f"{OURS},offload:all,disk:{named}", check=False)
    error = done.stderr.splitlines()[-1]
    assert error.startswith("ValueError")
    assert named in error
    assert words in error
