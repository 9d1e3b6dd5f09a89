"""Two ranks on two cards, under torchrun and accelerate. Collectives go through gloo."""

import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn

import pageweave
import simgpu
from harness import NATIVE, OURS, REAL_GPU, python
from paging import ALL

TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
ACCELERATE = (
    *("-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"),
    *("--main_process_port=0", "--rdzv_backend=c10d"),
)
TIGHT = f"{OURS},offload:auto,device_limit:24M"


def trained_weights(wrap):
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(24)]
    net = wrap(nn.Sequential(*layers).cuda())
    optimizer = torch.optim.SGD(net.parameters(), 0.1, foreach=False)
    losses = []
    for step in range(2):
        torch.manual_seed(step + 10 * torch.distributed.get_rank())
        loss = net(torch.randn(4096, 64).cuda()).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return [*losses, sum(weight.double().abs().sum().item() for weight in net.parameters())]


def large_weights():
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(512, 512) for _ in range(48))).cuda()
    net = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=2)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, foreach=True)
    for step in range(3):
        torch.manual_seed(step + 10 * torch.distributed.get_rank())
        net(torch.randn(4, 512).cuda()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [weight.double().abs().sum().item() for weight in net.parameters()]


def sharded(net):
    from torch.distributed.fsdp import FullyShardedDataParallel

    net[0] = FullyShardedDataParallel(net[0])
    return FullyShardedDataParallel(net)


def run_rank():
    torch.distributed.init_process_group("nccl" if REAL_GPU else "gloo")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    results = {}
    with simgpu.numerics_if(not REAL_GPU):
        for name, wrap in (("ddp", nn.parallel.DistributedDataParallel), ("fsdp", sharded)):
            before = pageweave.stats()["offload"]["bytes_to_host"]
            results[name] = trained_weights(wrap)
            results[f"{name} spilled"] = pageweave.stats()["offload"]["bytes_to_host"] > before
        if os.environ["LARGE_WEIGHTS"] == "True":
            results["large"] = large_weights()
    stats = pageweave.stats()
    results["cards"] = list(stats["devices"])
    results["limits"] = [stats["host"]["pinned_limit"], stats["offload"]["host_limit"]]
    Path(f"{torch.distributed.get_rank()}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()
    assert REAL_GPU or not simgpu.hazard()


def launch(launcher, conf, folder):
    settings = {"card": "card:p40,devices:2", "numerics": True, "LARGE_WEIGHTS": conf != TIGHT}
    python(*launcher, __file__, conf=conf, cwd=folder, **settings)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return launch(TORCHRUN, NATIVE, tmp_path_factory.mktemp("native"))


@pytest.mark.two_cards
@pytest.mark.parametrize("launcher", [TORCHRUN, ACCELERATE], ids=["torchrun", "accelerate"])
def test_ddp_and_fsdp_train_to_the_same_bits_on_cards_that_are_too_small(
    launcher, expected, tmp_path
):
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    for rank, results in enumerate(launch(launcher, TIGHT, tmp_path)):
        for name in ("ddp", "fsdp"):
            assert results[name] == expected[rank][name]
            assert results[f"{name} spilled"]
        assert results["cards"] == [rank]
        # Half of what one process would take.
        assert 0 < results["limits"][0] <= ram / 4
        assert 0 < results["limits"][1] <= ram / 3


@pytest.mark.two_cards
def test_ddp_trains_weights_of_twice_the_gpus_size(expected, tmp_path):
    for rank, results in enumerate(launch(TORCHRUN, ALL, tmp_path)):
        assert all(results[name] == expected[rank][name] for name in ("ddp", "fsdp", "large"))


if __name__ == "__main__":
    run_rank()
