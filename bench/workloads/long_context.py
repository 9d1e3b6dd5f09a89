"""Trainer on one long unpadded sequence: a Llama shape in fp16, with LoRA and checkpointing."""

import argparse
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments
from transformers.integrations import sdpa_attention

import pageweave
import simgpu
from workloads import common, finetune


def train(
    tokens: int,
    shape: str = "3b",
    lean: bool = False,
    attention: str = "sdpa",
    repeat_heads: bool = False,
) -> None:
    """Two steps, so that the optimizer's state is there. `repeat_heads` is half of lean."""
    base = finetune.base_model(shape, "cuda")
    base.config._attn_implementation = attention
    if repeat_heads and hasattr(sdpa_attention, "use_gqa_in_sdpa"):
        sdpa_attention.use_gqa_in_sdpa = lambda *_: False
    base.enable_input_require_grads()
    lora = LoraConfig(r=16, target_modules=finetune.PROJECTIONS, task_type="CAUSAL_LM")
    model = get_peft_model(pageweave.lean(base) if lean else base, lora)
    text = torch.zeros(tokens, dtype=torch.long)
    # Which attention is used depends on the values of the mask.
    with tempfile.TemporaryDirectory() as folder, simgpu.small_values_if_simulated():
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=1,
            max_steps=2,
            fp16=True,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": False},
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        row = {"input_ids": text, "attention_mask": torch.ones_like(text), "labels": text}
        Trainer(model, arguments, train_dataset=[row] * 2).train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", type=int)
    parser.add_argument("--shape", choices=finetune.SHAPES, default="3b")
    parser.add_argument("--lean", action="store_true")
    train(**vars(parser.parse_args()))
    common.report()
