"""Training T5-base in fp32 on random tokens, with fixed shapes. The weights are random."""

import argparse
from collections.abc import Iterator

import torch
from transformers import T5Config, T5ForConditionalGeneration

from workloads import common


def train(steps: int = 4, batch: int = 8, tokens: int = 512) -> Iterator[float]:
    config = T5Config(
        d_model=768,
        d_ff=3072,
        num_layers=12,
        num_heads=12,
        decoder_start_token_id=0,
        use_cache=False,
    )
    config._attn_implementation = "eager"
    with torch.device("cuda"):
        model = T5ForConditionalGeneration(config).train()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        text = torch.randint(config.vocab_size, (batch, tokens)).cuda()
        yield common.step(model(input_ids=text, labels=text).loss, optimizer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch", type=int, default=8)
    list(train(**vars(parser.parse_args())))
    common.report()
