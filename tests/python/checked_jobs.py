"""Running a job with its real launches checked, on a GPU of half its size."""

import gc

import torch

import simgpu
from harness import MIB, OURS, call
from paging import moved


def llama(layers=4):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=512,
        intermediate_size=2048,
        num_attention_heads=8,
        vocab_size=512,
        pad_token_id=0,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def twice(prepare, arguments):
    """`prepare` returns the job. Its second run reuses the kernels that the first compiled."""
    job = prepare(*arguments)
    job()
    peak = torch.cuda.max_memory_allocated()
    assert moved() == (0, 0)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(peak / 2 / torch.cuda.mem_get_info()[1])
    torch.cuda.reset_peak_memory_stats()
    before = {name: simgpu.counter(name) for name in ("launches_checked", "launches_unread")}
    job()
    torch.cuda.synchronize()
    return {
        "peak": peak,
        "reserved": torch.cuda.max_memory_reserved(),
        **{name: simgpu.counter(name) - count for name, count in before.items()},
        **dict(zip(("bytes_to_device", "bytes_to_host"), moved(), strict=True)),
    }


def run_in_half(prepare, *arguments, card="", **settings):
    """The child fails if there was a hazard."""
    conf, card = f"{OURS},offload:all", f"card:t4,launches:checked,{card}"
    found, notices = call(twice, prepare, arguments, conf=conf, card=card, **settings)
    print(found, notices)
    assert found["peak"] > 64 * MIB
    assert found["reserved"] <= found["peak"] / 2
    assert min(found["bytes_to_host"], found["bytes_to_device"]) > found["peak"] / 4
    assert found["launches_checked"] >= 50
    assert found["launches_unread"] == 0
    return found
