"""Trainer on long sequences: a model's shape with random weights, in fp16, with LoRA and
checkpointing. Only `--lean` imports pageweave."""

import argparse
import contextlib
import tempfile
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers.integrations import sdpa_attention

import simgpu
from workloads import common, finetune

SHAPES = [*finetune.SHAPES, "phi-4-mini", "qwen3-moe", "qwen2.5-vl"]
_IMAGE_SIDE, _IMAGE_TOKEN = 32, 151655


def _sizes(layers: int, hidden: int, heads: int, key_heads: int, **more: Any) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "max_position_embeddings": 131072,
        "use_cache": False,
        **more,
    }


def _other_model(shape: str) -> Any:
    if shape == "phi-4-mini":
        sizes = _sizes(32, 3072, 24, 8, intermediate_size=8192, vocab_size=200064)
        return transformers.Phi3ForCausalLM(
            transformers.Phi3Config(
                partial_rotary_factor=0.75, sliding_window=262144, tie_word_embeddings=True, **sizes
            )
        )
    if shape == "qwen3-moe":
        # Qwen3-30B-A3B, with the 12 of its 48 layers that make 15 GiB.
        sizes = _sizes(12, 2048, 32, 4, head_dim=128, moe_intermediate_size=768, num_experts=128)
        config = transformers.Qwen3MoeConfig(output_router_logits=True, **sizes)
        return transformers.Qwen3MoeForCausalLM(config)
    rope = {"type": "mrope", "mrope_section": [16, 24, 24]}
    text = _sizes(36, 2048, 16, 2, intermediate_size=11008, vocab_size=151936, rope_scaling=rope)
    vision = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 2048}
    return transformers.Qwen2_5_VLForConditionalGeneration(
        transformers.Qwen2_5_VLConfig(
            text_config=text, vision_config=vision, tie_word_embeddings=True
        )
    )


def _model(shape: str) -> Any:
    if shape in finetune.SHAPES:
        return finetune.base_model(shape, "cuda")
    torch.set_default_dtype(torch.float16)
    with torch.device("cuda"):
        model = _other_model(shape)
    torch.set_default_dtype(torch.float32)
    return model


def _batch(tokens: int, shape: str, layout: str) -> dict[str, torch.Tensor]:
    text = torch.randint(3, 2000, (2 if layout == "padded" else 1, tokens))
    if layout == "packed":
        return {
            "input_ids": text,
            "labels": text,
            "position_ids": torch.arange(tokens)[None] % 5000,
        }
    mask = torch.ones_like(text)
    mask[1:, tokens * 3 // 4 :] = 0
    batch = {"input_ids": text, "attention_mask": mask, "labels": text.masked_fill(mask == 0, -100)}
    if shape == "qwen2.5-vl":
        patches = _IMAGE_SIDE**2
        text[:, 0], text[:, 1 : 1 + patches // 4] = _IMAGE_TOKEN - 3, _IMAGE_TOKEN
        batch["pixel_values"] = torch.rand(len(text) * patches, 3 * 2 * 14 * 14)
        batch["image_grid_thw"] = torch.tensor([[1, _IMAGE_SIDE, _IMAGE_SIDE]] * len(text))
        batch["mm_token_type_ids"] = (text == _IMAGE_TOKEN).int()
    return batch


def train(
    tokens: int,
    shape: str = "3b",
    lean: bool = False,
    attention: str = "sdpa",
    repeat_heads: bool = False,
    layout: str = "one",
    steps: int = 2,
    callbacks: Any = None,
    modes: Any = (),
) -> None:
    """By default two steps, so that the optimizer's state is there. `repeat_heads` cures attention
    and leaves the logits."""
    torch.manual_seed(0)
    base = _model(shape)
    base.config._attn_implementation = attention
    if repeat_heads and hasattr(sdpa_attention, "use_gqa_in_sdpa"):
        sdpa_attention.use_gqa_in_sdpa = lambda *_: False
    base.enable_input_require_grads()
    if lean:
        import pageweave

        pageweave.lean(base)
    targets = [*finetune.PROJECTIONS, "qkv_proj", "gate_up_proj"]
    targets = finetune.PROJECTIONS[:4] if shape == "qwen3-moe" else targets
    model = get_peft_model(base, LoraConfig(r=16, target_modules=targets, task_type="CAUSAL_LM"))
    batch = _batch(tokens, shape, layout)
    # Which attention is used depends on the values of the mask.
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for mode in (simgpu.small_values_if_simulated(), *modes):
            stack.enter_context(mode)
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=1,
            max_steps=steps,
            fp16=True,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": False},
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        transformers.Trainer(
            model, arguments, lambda _: batch, [{}] * steps, callbacks=callbacks
        ).train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", type=int)
    parser.add_argument("--shape", choices=SHAPES, default="3b")
    parser.add_argument(
        "--layout",
        choices=["one", "padded", "packed"],
        default="one",
        help="one sequence; two, of which one is padded; or one that is packed from many",
    )
    parser.add_argument("--lean", action="store_true")
    train(**vars(parser.parse_args()))
    common.report()
