"""Trainer's evaluation of the Llama 3.2 1B shape, which concatenates all logits on the card."""

import argparse
import tempfile

import torch
from transformers import Trainer, TrainingArguments, trainer_pt_utils

from workloads import common, finetune


def evaluate(
    samples: int = 64,
    batch: int = 2,
    tokens: int = 512,
    accumulation: int | None = None,
    layers: int | None = None,
    keep_results: bool = True,
) -> None:
    """Trainer turns the logits into numpy at the end, which takes real RAM on the simulator."""
    if not keep_results:
        trainer_pt_utils.nested_numpify = lambda logits: logits.new_empty(0).cpu().numpy()
    model = finetune.base_model("1b", "cuda")
    model.model.layers = model.model.layers[:layers]
    text = torch.zeros(tokens, dtype=torch.long)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_eval_batch_size=batch,
            eval_accumulation_steps=accumulation,
            report_to=[],
            disable_tqdm=True,
        )
        Trainer(model, arguments, compute_metrics=lambda _: {}).evaluate(
            [{"input_ids": text, "labels": text}] * samples
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--accumulation", type=int, help="eval_accumulation_steps")
    evaluate(**vars(parser.parse_args()))
    common.report()
