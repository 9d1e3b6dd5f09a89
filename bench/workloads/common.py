"""What the workloads share."""

import torch


def report() -> None:
    print(f"finished with {torch.cuda.max_memory_reserved() / 2**20:.0f} MiB reserved at most")


def step(loss: torch.Tensor, optimizer: torch.optim.Optimizer) -> float:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()
