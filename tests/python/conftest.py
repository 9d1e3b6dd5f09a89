import torch

from harness import REAL_GPU, TORCH


def pytest_collection_modifyitems(config, items):
    """Leaves out, rather than skips, the tests that are meant for another machine or PyTorch."""

    def belongs(item):
        if any(mark.args > TORCH for mark in item.iter_markers("since")):
            return False
        if item.get_closest_marker("card_only"):
            return REAL_GPU
        if item.get_closest_marker("two_cards"):
            return not REAL_GPU or torch.cuda.device_count() >= 2
        return not REAL_GPU or item.get_closest_marker("card")

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)
