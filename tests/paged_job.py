"""A small job in plain PyTorch, for scripts/check_releases.py. It prints what happened as JSON."""

import ctypes
import hashlib
import json

import torch

import pageweave
import simgpu

WIDTH, LAYERS, STEPS = 1024, 6, 3


def train():
    torch.manual_seed(0)
    layers = [(torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU()) for _ in range(LAYERS)]
    model = torch.nn.Sequential(*(each for layer in layers for each in layer)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    for _ in range(STEPS):
        inputs = torch.randn(64, WIDTH).cuda()
        loss = (model(inputs) - inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model


def digest(model):
    whole = hashlib.sha256()
    for weight in model.parameters():
        copy = weight.detach().cpu()
        whole.update(ctypes.string_at(copy.data_ptr(), copy.nbytes))
    return whole.hexdigest()


losses, model = train()
found = {
    "losses": losses,
    "weights": digest(model),
    "backend": torch.cuda.get_allocator_backend(),
    "peak": torch.cuda.max_memory_allocated(),
    "launches_checked": simgpu.counter("launches_checked"),
}
if found["backend"] == "pageweave":
    moved = pageweave.stats()["offload"]
    found |= {name: moved[name] for name in ("bytes_to_host", "bytes_to_device")}
print(json.dumps(found))
