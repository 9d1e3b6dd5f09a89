"""A LoRA fine-tune of a Llama on random tokens, with batches of changing length.

By default it has the shape of Llama 3.2 3B, and its gradient checkpointing keeps each layer's
input on the host. Nothing is downloaded: the weights are random.
"""

import argparse
import os
import random
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from workloads import common

SHAPES = {
    # layers, hidden, intermediate, heads, key-value heads, vocabulary
    "70b": (80, 8192, 28672, 64, 8, 128256),
    "8b": (32, 4096, 14336, 32, 8, 128256),
    "3b": (28, 3072, 8192, 24, 8, 128256),
    "1b": (16, 2048, 8192, 32, 8, 128256),
    "tiny": (3, 128, 1024, 8, 2, 2048),
}
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class HostCheckpoint(torch.autograd.Function):
    non_blocking = True

    @staticmethod
    def forward(
        ctx: Any, layer: Callable[..., Any], hidden_states: torch.Tensor, *rest: Any
    ) -> Any:
        if HostCheckpoint.non_blocking:
            ctx.save_for_backward(hidden_states.to("cpu", non_blocking=True))
        else:
            ctx.save_for_backward(hidden_states.to("cpu"))
        ctx.layer, ctx.rest, ctx.device = layer, rest, hidden_states.device
        return layer(hidden_states, *rest)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden_states = ctx.saved_tensors[0].to(ctx.device, non_blocking=True)
        hidden_states = hidden_states.detach().requires_grad_()
        with torch.enable_grad():
            output = ctx.layer(hidden_states, *ctx.rest)
        torch.autograd.backward(output, gradient)
        return None, hidden_states.grad, *[None] * len(ctx.rest)


def checkpoint_on_cpu(layer: Callable[..., Any], *args: Any) -> Any:
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        return torch.utils.checkpoint.checkpoint(layer, *args, use_reentrant=True)


def unsloth_checkpoint() -> Callable[..., Any]:
    """The class that the installed release of Unsloth puts around a Llama's layers."""
    # Importing unsloth itself would also replace the loss.
    os.environ["UNSLOTH_IS_PRESENT"] = "1"
    from unsloth_zoo import gradient_checkpointing as zoo

    if version("unsloth").startswith("2025.1."):
        return lambda layer, *args: zoo.Unsloth_Offloaded_Gradient_Checkpointer.apply(layer, *args)
    zoo.patch_unsloth_smart_gradient_checkpointing(torch.float16)
    return lambda layer, *args: zoo.UnslothCheckpointFunction.apply(layer, True, *args)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="3b")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", type=int, default=8, help="forward and backward passes")
    parser.add_argument("--accumulate", type=int, default=4)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--tokens", type=int, nargs=2, default=(256, 2048), metavar=("MIN", "MAX"))
    parser.add_argument(
        "--checkpointing",
        choices=["host", "blocking", "save_on_cpu", "unsloth", "reentrant", "nonreentrant", "none"],
        default="host",
    )
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(arguments)


def llama_config(shape: str, **settings: Any) -> LlamaConfig:
    layers, hidden, intermediate, heads, key_value_heads, vocabulary = SHAPES[shape]
    return LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_attention_heads=heads,
        num_key_value_heads=key_value_heads,
        vocab_size=vocabulary,
        max_position_embeddings=131072,
        tie_word_embeddings=shape not in ("8b", "70b"),
        use_cache=False,
        **settings,
    )


def base_model(shape: str, device: str) -> Any:
    """The tiny shape is made on the CPU in fp32, so that every device starts from the same bits."""
    if shape == "tiny":
        return LlamaForCausalLM(llama_config(shape, attn_implementation="eager"))
    torch.set_default_dtype(torch.float16)
    with torch.device(device):
        model = LlamaForCausalLM(llama_config(shape))
    torch.set_default_dtype(torch.float32)
    return model


def build(options: argparse.Namespace) -> Any:
    torch.manual_seed(options.seed)
    base = base_model(options.shape, options.device)
    if options.checkpointing != "none":
        base.gradient_checkpointing_enable(
            {"use_reentrant": options.checkpointing != "nonreentrant"}
        )
        base.enable_input_require_grads()
    model = get_peft_model(base, LoraConfig(r=16, target_modules=PROJECTIONS))
    if options.checkpointing in ("host", "blocking"):
        HostCheckpoint.non_blocking = options.checkpointing == "host"
        base._set_gradient_checkpointing(gradient_checkpointing_func=HostCheckpoint.apply)
    elif options.checkpointing == "save_on_cpu":
        base._set_gradient_checkpointing(gradient_checkpointing_func=checkpoint_on_cpu)
    elif options.checkpointing == "unsloth":
        base._set_gradient_checkpointing(gradient_checkpointing_func=unsloth_checkpoint())
    return model.to(options.device).train()


def train(model: Any, options: argparse.Namespace) -> Iterator[tuple[int, float]]:
    """Yields the length and the loss of each batch."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=2e-4, foreach=False)
    lengths = random.Random(options.seed)
    for step in range(1, options.steps + 1):
        length = lengths.randint(*options.tokens)
        tokens = torch.randint(model.config.vocab_size, (options.batch, length))
        mask = torch.ones_like(tokens)
        mask[0, length // 2 :] = 0
        tokens, mask = tokens.to(options.device), mask.to(options.device)
        loss = model(input_ids=tokens, attention_mask=mask, labels=tokens).loss
        (loss / options.accumulate).backward()
        if step % options.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
        yield length, loss.item()


def main() -> None:
    options = parse()
    model = build(options)
    for step, (length, loss) in enumerate(train(model, options), 1):
        print(f"step {step}: {length} tokens, loss {loss!r}", flush=True)
    if options.device != "cpu":
        common.report()


if __name__ == "__main__":
    main()
