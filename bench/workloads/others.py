"""Smaller jobs whose allocations differ in kind from a fine-tune's. Each yields after a step."""

import random
from collections.abc import Iterator

import torch
from transformers import ResNetConfig, ResNetForImageClassification

from workloads import common, finetune


@torch.no_grad()
def concatenate_logits(steps: int) -> Iterator[None]:
    """What Trainer's evaluation does with batches of changing length."""
    model, lengths = finetune.base_model("1b", "cuda").eval(), random.Random(0)
    gathered = None
    for _ in range(min(steps, 32)):
        tokens = torch.zeros(2, lengths.randint(128, 512), dtype=torch.long).cuda()
        logits = model(tokens).logits.flatten(0, 1)
        gathered = logits if gathered is None else torch.cat([gathered, logits])
        yield


@torch.no_grad()
def generate(steps: int) -> Iterator[None]:
    """A step is a prompt and eight tokens, with a cache that grows by concatenation."""
    model, lengths = finetune.base_model("1b", "cuda").eval(), random.Random(0)
    for _ in range(steps):
        tokens, cache = torch.zeros(8, lengths.randint(64, 1024), dtype=torch.long).cuda(), None
        for _ in range(8):
            output = model(tokens, past_key_values=cache, use_cache=True)
            tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
        yield


def classify_images(steps: int) -> Iterator[float]:
    """ResNet-50 at changing resolutions."""
    with torch.device("cuda"):
        model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).train()
    optimizer, sides = torch.optim.SGD(model.parameters(), momentum=0.9), random.Random(0)
    for _ in range(steps):
        side = sides.randrange(160, 352, 16)
        images = torch.empty(64, 3, side, side, device="cuda")
        yield common.step(model(images, torch.zeros(64, dtype=torch.long).cuda()).loss, optimizer)


def train_on_two_streams(steps: int) -> Iterator[None]:
    """A student trains on the default stream while its teacher runs on another."""
    options = finetune.parse(["--shape=1b", "--checkpointing=reentrant", f"--steps={steps}"])
    teacher, side = finetune.base_model("1b", "cuda").eval(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    for length, _ in finetune.train(finetune.build(options), options):
        with torch.cuda.stream(side), torch.no_grad():
            teacher(torch.zeros(options.batch, length, dtype=torch.long).cuda())
        yield
