"""Mixtures of experts that exceed the GPU: the same bits, sound launches and little traffic."""

import hashlib

import pytest
import torch

import simgpu
from harness import MIB, NATIVE, OURS, REAL_GPU, TORCH, call
from paging import is_paging, moved

LIMIT = 40 * MIB
PAGED = f"{OURS},offload:all,device_limit:{LIMIT},poison:on"
LAYERS, EXPERTS, CHOSEN, WIDTH = 4, 16, 2, 256
EXPERT = 3 * WIDTH * WIDTH * 4
# transformers 4, which the older stack has, makes a module of each expert.
IMPLEMENTATIONS = ["eager", "batched_mm", "grouped_mm"] if TORCH >= (2, 9) else [None]


def mixture(implementation):
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    config = MixtralConfig(
        num_hidden_layers=LAYERS,
        num_local_experts=EXPERTS,
        num_experts_per_tok=CHOSEN,
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=512,
        initializer_range=0.2,
        attn_implementation="eager",
        **({"experts_implementation": implementation} if implementation else {}),
    )
    assert LAYERS * EXPERTS * EXPERT > LIMIT
    return MixtralForCausalLM(config).cuda()


def tokens(count, seed=0):
    return torch.randint(512, (1, count), generator=torch.Generator().manual_seed(seed)).cuda()


def decode(model, count):
    """By hand, since `generate` would switch from grouped products to batched ones. Returns the
    logits, and what the last half of the tokens fetched."""
    logits, cache = [], None
    with torch.no_grad():
        for position, token in enumerate(tokens(count).split(1, 1)):
            if position == count // 2:
                before = moved()[0] if is_paging() else 0
            output = model(token, past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            logits.append(output.logits)
    return logits, (moved()[0] if is_paging() else 0) - before


def decode_and_train(implementation):
    model = mixture(implementation)
    results, fetched = decode(model.eval(), 8)
    prompt = tokens(3, 1)
    results.append(model.generate(prompt, max_new_tokens=3, do_sample=False, pad_token_id=0))
    optimizer = torch.optim.SGD(model.train().parameters(), 0.01, foreach=False)
    # The first step reads a few experts, and the second nearly all.
    for length in 2, 8:
        optimizer.zero_grad()
        batch = tokens(length, length)
        model(batch, labels=batch, use_cache=False).loss.backward()
        results += [each.grad.cpu() for each in model.parameters() if each.grad is not None]
        optimizer.step()
    results += decode(model.eval(), 2)[0]
    return [hashlib.sha1(each.cpu().numpy().tobytes()).hexdigest() for each in results], fetched


@pytest.mark.card
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_logits_and_gradients_have_the_same_bits(implementation):
    settings = {"card": "card:3090,context:0", "numerics": True}
    (expected, _), _ = call(decode_and_train, implementation, conf=NATIVE, **settings)
    (found, fetched), said = call(decode_and_train, implementation, conf=PAGED, **settings)
    assert found == expected
    assert not said
    # Under --numerics, the experts that transformers 4 gives no token are read too.
    if implementation or REAL_GPU:
        assert 0 < fetched <= 4 * LAYERS * CHOSEN * EXPERT


def decode_with_seeded_routing(implementation):
    with simgpu.small_values_if_simulated():
        model = mixture(implementation).eval()
        _, fetched = decode(model, 16)
        batch = tokens(4)
        model.train()(batch, labels=batch, use_cache=False).loss.backward()
    assert simgpu.counter("launches_checked") > 1000
    return fetched / 8


@pytest.mark.parametrize("card", ["3090", "t4"])
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_launches_are_sound_and_a_token_fetches_less_than_it_reads(implementation, card):
    fetched, _ = call(
        decode_with_seeded_routing, implementation, conf=PAGED, card=f"card:{card},context:0"
    )
    assert 0 < fetched < 0.8 * LAYERS * CHOSEN * EXPERT
