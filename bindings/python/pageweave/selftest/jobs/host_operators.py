"""PyTorch's kernels and cuBLAS on host pages, and on a block of mixed pages."""

import torch

from ..probes import driver, host_pages
from ..probes.host_memory import as_tensor
from ..problems import require

_WIDTH = 512


def compare() -> None:
    """The numbers are small integers, so every order of summation gives the CPU's result."""
    driver.start()
    page = host_pages.page_size()
    for kind, block in host_pages.blocks(page).items():
        tested = as_tensor(block, 4 * page).view(-1, _WIDTH)
        values = torch.randint(4, tested.shape).float()
        narrow = torch.randint(4, (_WIDTH, 8)).float()
        torch.mul(values.cuda(), 2, out=tested)
        same = torch.equal((tested + 1).cpu(), 2 * values + 1)
        require(same, f"PyTorch's kernels give wrong results on {kind}")
        product = 2 * values @ narrow
        same = torch.equal((tested @ narrow.cuda()).cpu(), product)
        require(same, f"cuBLAS reads wrong values from {kind}")
        torch.mm(product.cuda(), narrow.T.cuda(), out=tested)
        require(torch.equal(tested.cpu(), product @ narrow.T), f"cuBLAS writes wrongly to {kind}")
