"""Small jobs that each run out of memory in a different way. The weights are random."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

from workloads import common, evaluate, finetune, hubert, t5

_MIB = 2**20


def _llama(
    layers: int, dtype: torch.dtype = torch.float16, device: str = "cuda", **settings: Any
) -> Any:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 32000}
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        num_attention_heads=16,
        max_position_embeddings=2**17,
        **sizes | settings,
    )
    torch.set_default_dtype(dtype)
    with torch.device(device):
        model = transformers.LlamaForCausalLM(config)
    torch.set_default_dtype(torch.float32)
    return model


def _train(model: Any, batch: int, tokens: int) -> None:
    model.train().config.use_cache = False
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    for _ in range(2):
        text = torch.zeros(batch, tokens, dtype=torch.long).cuda()
        common.step(model(input_ids=text, labels=text).loss, optimizer)


def _lora(layers: int, batch: int, tokens: int, checkpoints: bool = False, **settings: Any) -> None:
    model = _llama(layers, **settings)
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": True})
        model.enable_input_require_grads()
    _train(
        get_peft_model(model, LoraConfig(r=16, target_modules=finetune.PROJECTIONS)), batch, tokens
    )


def _generate(layers: int, batch: int, prompt: int, new: int) -> None:
    text = torch.ones(batch, prompt, dtype=torch.long).cuda()
    _llama(layers, intermediate_size=1024).eval().generate(
        text,
        attention_mask=torch.ones_like(text),
        max_new_tokens=new,
        do_sample=False,
        eos_token_id=[],
        pad_token_id=0,
    )


def _load() -> None:
    _llama(48, device="meta").to_empty(device="cuda")


def _perceptron() -> None:
    layers = (torch.nn.Linear(8192, 8192, device="cuda") for _ in range(12))
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(2):
        common.step(model(torch.empty(4096, 8192, device="cuda")).sum(), optimizer)


def _distances() -> None:
    points = torch.empty(30000, 64, device="cuda")
    (points @ points.T).softmax(1).sum().item()


def _holes() -> None:
    """Small tensors, each in what was a large one, outlive the rest."""
    empty = functools.partial(torch.empty, dtype=torch.uint8, device="cuda")
    kept = []
    for _ in range(20):
        empty(256 * _MIB)
        kept.append([empty(8 * _MIB), empty(248 * _MIB)])
    kept = [each[:1] for each in kept]
    empty(2048 * _MIB)


JOBS: dict[str, Callable[[], object]] = {
    "loading": _load,
    "optimizer state": lambda: _train(_llama(8, torch.float32), 1, 128),
    "activations": functools.partial(_lora, 8, 4, 2048),
    "checkpoints": functools.partial(
        _lora, 16, 8, 4096, True, intermediate_size=1024, vocab_size=1024
    ),
    "logits": functools.partial(_lora, 2, 1, 8192, True, vocab_size=128256),
    "attention": functools.partial(_lora, 2, 1, 8192, True, attn_implementation="eager"),
    "long prompt": functools.partial(_generate, 24, 1, 32768, 3),
    "many prompts": functools.partial(_generate, 8, 2048, 16, 24),
    "t5": lambda: list(t5.train(2, batch=4)),
    "audio": lambda: list(hubert.train(batch=8)),
    "evaluation": functools.partial(evaluate.evaluate, 32, layers=2, keep_results=False),
    "perceptron": _perceptron,
    "one large tensor": _distances,
    "holes": _holes,
}
