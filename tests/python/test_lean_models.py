"""Every causal language model of transformers, with and without lean, on the CPU.

A seeded sample is run. `make test-models` sets PAGEWEAVE_ALL_MODELS, and runs them all.
"""

import collections
import copy
import os
import random

import pytest
import torch
import transformers

import pageweave
import tiny_models
from harness import CHECKOUT
from lean_support import Largest, fresh_notices, little_room

SAMPLE = 12
ROUNDING = 2e-4


def step(model, is_padded):
    model.zero_grad()
    torch.manual_seed(2)
    loss = model(**tiny_models.batch(model, is_padded)).loss
    loss.backward()
    gradients = {name: each.grad for name, each in model.named_parameters()}
    return loss.detach(), {name: each for name, each in gradients.items() if each is not None}


def difference(got, expected):
    """Relative. A gradient that is nearly nothing is compared on the scale of the others."""
    (loss, gradients), (right_loss, right_gradients) = got, expected
    scale = max(each.norm() for each in right_gradients.values())
    assert scale > 0
    errors = [(loss - right_loss).abs() / right_loss]
    for name in gradients.keys() | right_gradients.keys():
        mine, right = (each.get(name, torch.zeros(())) for each in (gradients, right_gradients))
        errors.append((mine - right).norm() / max(right.norm(), scale / 100))
    return torch.stack(errors).max().item()


def compare(kind):
    """Whether the loss was chunked, and the largest difference."""
    built = tiny_models.build(kind)
    checkpointed = copy.deepcopy(built)
    if built.supports_gradient_checkpointing:
        checkpointed.gradient_checkpointing_enable({"use_reentrant": False})
    runs = [(built, False), (checkpointed, True)]
    try:
        expected = [step(copy.deepcopy(model), is_padded) for model, is_padded in runs]
        assert all(each.isfinite().all() for _, got in expected for each in got.values()), "NaN"
    except Exception as error:
        raise tiny_models.UnbuildableError(f"it fails without lean: {error!s:.40}") from None
    with little_room(), fresh_notices() as said, Largest(tiny_models.VOCABULARY) as largest:
        got = [step(pageweave.lean(model), is_padded) for model, is_padded in runs]
    assert len(said) <= 1
    is_chunked = largest.rows < 2 * 71
    assert is_chunked != any("chunked loss (it" in line for line in said), (largest.rows, said)
    return is_chunked, max(map(difference, got, expected))


def test_each_agrees_to_rounding_and_most_get_the_chunked_loss():
    kinds = sorted(tiny_models.KINDS)
    if not os.environ.get("PAGEWEAVE_ALL_MODELS"):
        kinds = random.Random(0).sample(kinds, SAMPLE)
    outcomes, worst = collections.defaultdict(list), 0
    for kind in kinds:
        try:
            is_chunked, error = compare(kind)
        except tiny_models.UnbuildableError as reason:
            outcomes["not built"].append(f"{kind} ({reason})")
            continue
        outcome = "chunked" if is_chunked else "loss left alone"
        outcomes[outcome if error < ROUNDING else "different"].append(kind)
        worst = max(worst, error)
    print(f"\n{len(outcomes['chunked'])} of {len(kinds)} chunked; largest difference {worst:.1e}")
    print(*(f"{name}: {each}" for name, each in outcomes.items() if name != "chunked"), sep="\n")
    assert not outcomes["different"]
    assert len(outcomes["chunked"]) >= 0.8 * len(kinds)


@pytest.mark.downloads
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_pretrained_model_has_the_same_perplexity(name):
    """On the Apache licence, in two rows of which one is padded."""
    text = " ".join((CHECKOUT / "LICENSE").read_text().split())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    tokens = tokens[0, :2000].view(2, -1)
    mask = torch.ones_like(tokens)
    mask[1, 700:] = 0
    inputs = {"attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
    model = transformers.AutoModelForCausalLM.from_pretrained(name).float()
    with torch.no_grad():
        plain = model(tokens, **inputs).loss.exp().item()
        with little_room(32 << 20, 128), fresh_notices() as said, Largest(1000) as largest:
            lean = pageweave.lean(model)(tokens, **inputs).loss.exp().item()
    print(f"\n{name}: {plain:.6f} without lean, {lean:.6f} with it")
    assert not said
    assert not largest.has_seen_a_square
    assert plain < 200
    assert lean == pytest.approx(plain, rel=1e-5)
