"""Classifying random audio with HuBERT-base, each batch padded to its longest clip."""

import argparse
import random
from collections.abc import Iterator, Sequence

import torch
from transformers import HubertConfig, HubertForSequenceClassification

from workloads import common

SAMPLE_RATE = 16000


def train(
    steps: int = 2, batch: int = 32, seconds: Sequence[float] = (70.25, 70.25), half: bool = True
) -> Iterator[float]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = HubertForSequenceClassification(HubertConfig(apply_spec_augment=False)).train()
    model.freeze_feature_encoder()
    optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
    lengths = random.Random(0)
    for _ in range(steps):
        audio = torch.empty(batch, int(lengths.uniform(*seconds) * SAMPLE_RATE), device="cuda")
        with torch.autocast("cuda", torch.float16, half):
            loss = model(audio, labels=torch.zeros(batch, dtype=torch.long).cuda()).loss
        yield common.step(loss, optimizer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--seconds", type=float, nargs=2, default=(70.25, 70.25))
    list(train(**vars(parser.parse_args())))
    common.report()
