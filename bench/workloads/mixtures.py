"""Mixtures of experts that exceed the GPU, written as for one that is large enough.

Nothing is downloaded: the weights are random, in bfloat16.
"""

from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

from workloads import too_large

# The model type, and where the published configuration differs from that type's defaults.
SHAPES: dict[str, tuple[str, dict[str, int]]] = {
    "Qwen3-30B-A3B": ("qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128}),
    "Mixtral 8x7B": ("mixtral", {}),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "OLMoE-1B-7B": ("olmoe", {"intermediate_size": 1024}),
}


class Expert(torch.nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate, self.up = (torch.nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down = torch.nn.Linear(inner, width, bias=False)

    def forward(self, states: torch.Tensor) -> Any:
        return self.down(torch.nn.functional.silu(self.gate(states)) * self.up(states))


class SeparateExperts(torch.nn.ModuleList):
    """A module for each expert, as in transformers 4 and in quantised checkpoints."""

    def forward(
        self, states: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        mixed = torch.zeros_like(states)
        for number in chosen.unique().tolist():
            tokens, ranks = torch.where(chosen == number)
            mixed.index_add_(0, tokens, self[number](states[tokens]) * weights[tokens, ranks, None])
        return mixed


def config_of(shape: str, layers: int | None = None) -> Any:
    kind, sizes = SHAPES[shape]
    return transformers.AutoConfig.for_model(
        kind, **sizes | ({"num_hidden_layers": layers} if layers else {})
    )


def experts_of(model: Any) -> list[Any]:
    """The module that holds each layer's experts."""
    return [each for name, each in model.named_modules() if name.endswith(".experts")]


def build(config: Any, separate: bool = False, peer_weights: float | None = None) -> Any:
    """With `peer_weights`, accelerate's device map leaves so many GiB on the GPU."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    device = "cuda" if peer_weights is None else "meta"
    with torch.device("meta" if separate else device):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for layer in model.model.layers if separate else []:
            count, width, inner = layer.mlp.experts.down_proj.shape
            layer.mlp.experts = SeparateExperts(Expert(width, inner) for _ in range(count))
    torch.set_default_dtype(torch.float32)
    if peer_weights is not None:
        # Only its time is wanted, and random numbers would take minutes on the host.
        return too_large.dispatch(model.to_empty(device="cpu").eval(), peer_weights)
    if separate:
        model.to_empty(device="cuda").init_weights()
    return model.eval()


def with_lora(model: Any, peer: bool = False) -> Any:
    """On the attention's projections, with checkpointing."""
    # The other kind stops recomputing early, before accelerate's hook can offload the experts.
    model.gradient_checkpointing_enable({"use_reentrant": peer})
    model.config.use_cache = False
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    model = get_peft_model(model, LoraConfig(r=16, target_modules=targets))
    # Beside a weight that a device map has offloaded, peft leaves an adapter without memory.
    for name, module in model.named_modules():
        if name.endswith(("lora_A.default", "lora_B.default")) and not module.weight.is_cuda:
            module.to_empty(device="cuda").reset_parameters()
    return model.train()
