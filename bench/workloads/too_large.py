"""Jobs whose weights, state or cache exceed the GPU, written as for one that is large enough.

Nothing is downloaded: the weights are random. `--peer` rewrites the job for FSDP2's CPU offload, or
for accelerate's device map.
"""

import argparse
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers.pytorch_utils import id_tensor_storage

from workloads import common, finetune

GIB = 2**30


@dataclass(frozen=True)
class Job:
    shape: str
    tokens: int
    batch: int = 1
    trains: str | None = None  # "lora" or "all"
    peer_weights: float = 0  # GiB that a device map may leave on the GPU
    saves_after: int | None = None  # so many steps
    is_loaded: bool = False  # each weight is written once and in order, as from a checkpoint


JOBS = {
    "lora": Job("qwen-14b", 2048, trains="lora"),
    "loaded": Job("qwen-14b", 2048, trains="lora", is_loaded=True),
    "70b": Job("70b", 2048, trains="lora", is_loaded=True),
    "full": Job("3b", 1024, trains="all"),
    "decode": Job("8b", 128, peer_weights=11.5),
    "cache": Job("8b", 128, batch=640, peer_weights=2),
}


def _config(shape: str, layers: int | None) -> Any:
    config: Any = (
        finetune.llama_config(shape)
        if shape in finetune.SHAPES
        else transformers.Qwen2Config(
            num_hidden_layers=layers or 48,
            hidden_size=5120,
            intermediate_size=13824,
            num_attention_heads=40,
            num_key_value_heads=8,
            vocab_size=152064,
            use_cache=False,
        )
    )
    config.num_hidden_layers = layers or config.num_hidden_layers
    return config


def _shard(model: Any, layers: Any) -> None:
    from torch._C._distributed_c10d import HashStore
    from torch.distributed import init_process_group
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    # One rank sends nothing, so it needs no NCCL.
    init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cuda", (1,))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy())


def dispatch(model: Any, weights: float) -> Any:
    from accelerate import dispatch_model, infer_auto_device_map

    places = infer_auto_device_map(
        model,
        max_memory={0: int(weights * GIB), "cpu": 1024 * GIB},
        no_split_module_classes=model._no_split_modules,
    )
    return dispatch_model(model, places, main_device=torch.device("cuda", 0))


def _load(model: Any) -> None:
    for module in model.modules():
        module.to_empty(device="cuda", recurse=False)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            tensor.detach().normal_(0, 0.02)


def build(job: Job, peer: bool = False, layers: int | None = None) -> Any:
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float32 if job.trains == "all" else torch.float16)
    with torch.device("meta" if peer or job.is_loaded else "cuda"):
        config = _config(job.shape, layers)
        is_qwen = isinstance(config, transformers.Qwen2Config)
        model: Any = (transformers.Qwen2ForCausalLM if is_qwen else transformers.LlamaForCausalLM)(
            config
        )
    torch.set_default_dtype(torch.float32)
    if peer:
        # Only its time is wanted, and random numbers would take minutes on the host.
        model.to_empty(device="cpu").tie_weights()
    elif job.is_loaded:
        _load(model)
    if not job.trains:
        return dispatch(model.eval(), job.peer_weights) if peer else model.eval()
    blocks = model.model.layers
    model.gradient_checkpointing_enable({"use_reentrant": False})
    if job.trains == "lora":
        model = get_peft_model(model, LoraConfig(r=16, target_modules=finetune.PROJECTIONS))
    if peer:
        _shard(model, blocks)
    return model.train()


def save(model: Any, optimizer: torch.optim.Optimizer) -> None:
    """Both kinds of saver ask for each tensor's address, to find those that share memory."""
    weights = model.state_dict()
    for each in weights.values():
        id_tensor_storage(each)
    torch.save([weights, optimizer.state_dict()], os.devnull)


def train(model: Any, job: Job, steps: int, after_step: Callable[[], object]) -> list[float]:
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5)
    losses = []
    for step in range(steps):
        tokens = torch.randint(model.config.vocab_size, (job.batch, job.tokens)).cuda()
        with torch.autocast("cuda", torch.float16, enabled=job.trains == "all"):
            loss = model(input_ids=tokens, labels=tokens).loss
        losses.append(common.step(loss, optimizer))
        if step + 1 == job.saves_after:
            save(model, optimizer)
        after_step()
    return losses


def generate(model: Any, job: Job, steps: int, after_step: Callable[[], object]) -> list[int]:
    def observe(_tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        after_step()
        return scores

    prompt = torch.randint(3, model.config.vocab_size, (job.batch, job.tokens)).cuda()
    tokens = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=steps,
        do_sample=False,
        use_cache=True,
        eos_token_id=[],
        pad_token_id=0,
        logits_processor=transformers.LogitsProcessorList([observe]),
    )
    return list(tokens[0, job.tokens :].tolist())


def run(model: Any, job: Job, steps: int, after_step: Callable[[], object]) -> Any:
    """Returns the losses, or the new tokens. A token is a step."""
    return (train if job.trains else generate)(model, job, steps, after_step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--peer", action="store_true")
    options = parser.parse_args()
    job = JOBS[options.job]
    print(run(build(job, options.peer), job, options.steps, lambda: None))
    common.report()


if __name__ == "__main__":
    main()
