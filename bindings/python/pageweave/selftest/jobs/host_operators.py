"""PyTorch's kernels and cuBLAS on host pages, and on a block of mixed pages."""

import torch

from ..probes import driver, host_pages
from ..problems import require

_WIDTH = 512


def _as_tensor(address: int, size: int) -> torch.Tensor:
    """As with a block from an allocator, PyTorch does not ask the driver where the memory is."""
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cuda:0"), size)
    return torch.empty(0, device="cuda").set_(storage)


def compare() -> None:
    """The numbers are small integers, so every order of summation gives the CPU's result."""
    driver.start()
    page = host_pages.page_size()
    for kind, block in host_pages.blocks(page).items():
        tested = _as_tensor(block, 4 * page).view(-1, _WIDTH)
        values = torch.randint(4, tested.shape).float()
        narrow = torch.randint(4, (_WIDTH, 8)).float()
        torch.mul(values.cuda(), 2, out=tested)
        same = torch.equal((tested + 1).cpu(), 2 * values + 1)
        require(same, f"PyTorch's kernels give wrong results on {kind}")
        same = torch.equal((tested @ narrow.cuda()).cpu(), 2 * values @ narrow)
        require(same, f"cuBLAS reads wrong values from {kind}")
        left = values[:, :8].contiguous()
        torch.mm(left.cuda(), narrow.cuda().T, out=tested)
        require(torch.equal(tested.cpu(), left @ narrow.T), f"cuBLAS writes wrongly to {kind}")
