"""CUDA graphs, which keep the addresses of their operands."""

import torch

from ...problems import require
from ...settings import ADDRESS_LIMIT
from . import support
from .support import SIZE, Abilities, evict_all, evicted, filled, holds


def a_graph_over_evicted_tensors(_: Abilities) -> None:
    source, copy, total = filled(1), filled(0), filled(0)
    # A kernel must have run once before it is captured.
    torch.add(source, 1, out=total)
    evict_all()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        copy.copy_(source)
        torch.add(source, 1, out=total)
    for value in (2, 3):
        source.copy_(evicted(value))
        support.outgrow_the_gpu()
        evict_all()
        graph.replay()
        evict_all()
        require(holds(copy, value), "the graph's copy is wrong")
        require(support.computed(total, value + 1), "the graph's sum is wrong")


def the_operands_of_a_deleted_graph(_: Abilities) -> None:
    """Each graph's operands take a quarter of the GPU, so they must be free to move again."""
    tensors = []
    for value in range(6):
        source, copy = filled(value, ADDRESS_LIMIT // 8), filled(-1, ADDRESS_LIMIT // 8)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            copy.copy_(source)
        graph.replay()
        torch.cuda.synchronize()
        del graph
        tensors += [source, copy]
    support.require_values(tensors[1::2], 0, "the graph's copy is wrong")


def a_graph_larger_than_the_gpu(_: Abilities) -> None:
    """It may work, on host pages. If not, it must raise an error and leave the process usable."""
    sources = [filled(value) for value in range(support.TOO_MANY)]
    firsts = filled(-1, SIZE)[: len(sources)]
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            for index, source in enumerate(sources):
                firsts[index : index + 1].copy_(source[:1])
        graph.replay()
    except torch.cuda.OutOfMemoryError as error:
        require("graph" in str(error), "the error does not mention the graph")
    else:
        require(firsts.tolist() == list(range(len(sources))), "the graph's copies are wrong")
    del graph
    support.require_values(sources, 0, "a tensor changed")
    support.outgrow_the_gpu()
