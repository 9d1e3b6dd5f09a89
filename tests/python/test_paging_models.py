"""offload:all gives the same bits. Each case runs with room under PyTorch's allocator, and then in
half of the weights' size, with late streams and with evicted memory poisoned."""

import copy
import functools
import hashlib
import io
import tempfile
from pathlib import Path

import pytest
import torch

import pageweave
import simgpu
import small_llama
from harness import NATIVE, REAL_GPU, TORCH, call
from paging import ALL, LIMIT, is_paging, moved

pytestmark = pytest.mark.card
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def llama(tied=False):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        num_hidden_layers=3,
        hidden_size=512,
        intermediate_size=2048,
        num_attention_heads=4,
        vocab_size=512,
        tie_word_embeddings=tied,
        attn_implementation="eager",
    )
    model = LlamaForCausalLM(config)
    assert sum(weight.nbytes for weight in model.parameters()) > 2 * LIMIT
    return model


def digest(tensors):
    return [hashlib.sha1(each.detach().cpu().numpy().tobytes()).hexdigest() for each in tensors]


def loss_on(model, seed, length=40):
    tokens = small_llama.tokens(seed, length)[None].cuda()
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


@case
def lora_with_changing_lengths_accumulation_and_evaluation():
    base = llama()
    model = small_llama.with_lora(base).to("cuda")
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, losses = torch.optim.SGD(trained, 0.1), []
    for step, length in enumerate((40, 24, 56, 33)):
        base.gradient_checkpointing_enable({"use_reentrant": step < 2})
        losses.append(loss_on(model.train(), step, length))
        losses[-1].backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
            with torch.inference_mode():
                losses.append(loss_on(model.eval(), 9))
    return digest(losses + trained)


@case
def foreach_adamw_with_clipping_and_a_scaler():
    with torch.device("cuda"):
        model = llama()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    scaler, seen = torch.cuda.amp.GradScaler(init_scale=4), []
    for step in range(2):
        seen.append(loss_on(model, step))
        scaler.scale(seen[-1]).backward()
        scaler.unscale_(optimizer)
        seen.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=True))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return digest([*seen, *model.parameters()])


@case
def fused_adamw_with_tied_weights():
    model = llama(tied=True).cuda()
    # Before 2.4 it has no twin on the CPU.
    optimizer = torch.optim.AdamW(model.parameters(), fused=REAL_GPU or TORCH >= (2, 4))
    for step in range(2):
        loss_on(model, step).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return digest(model.parameters())


@case
def generation_with_a_cache():
    prompt = torch.stack([small_llama.tokens(seed, 24) for seed in range(2)]).cuda()
    found = (
        llama()
        .cuda()
        .generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=4,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
    )
    return digest([found.sequences, *found.logits])


def files_in(folder):
    found = sorted(Path(folder).rglob("*.safetensors"))
    assert found
    return [hashlib.sha1(file.read_bytes()).hexdigest() for file in found]


@case
def saving_and_loading():
    from safetensors.torch import load_file, save_model

    model, zipped, legacy = llama(tied=True).cuda(), io.BytesIO(), io.BytesIO()
    torch.save(model.state_dict(), zipped)
    torch.save(model.state_dict(), legacy, _use_new_zipfile_serialization=False)
    seen = digest(copy.deepcopy(model).parameters())
    for file in (zipped, legacy):
        file.seek(0)
        seen += digest(torch.load(file, weights_only=False).values())
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, max_shard_size="20MB")
        loaded = type(model).from_pretrained(folder, device_map={"": 0})
        save_model(loaded, f"{folder}/whole.safetensors")
        seen += digest(load_file(f"{folder}/whole.safetensors", "cuda").values())
        seen += files_in(folder)
    # Nothing of this may leave an address escaped, which would make each step write the weights.
    loss_on(loaded.requires_grad_(False), 0)
    before = is_paging() and moved()[1]
    seen += digest([loss_on(loaded, 1)])
    assert not before or moved()[1] - before < LIMIT / 2
    return seen


@case
def a_trainer_that_resumes():
    from transformers import Trainer, TrainingArguments

    rows = [dict.fromkeys(("input_ids", "labels"), small_llama.tokens(n, 16)) for n in range(4)]
    with tempfile.TemporaryDirectory() as folder:
        for resumed in (None, f"{folder}/checkpoint-1"):
            settings = small_llama.arguments(folder, False, max_steps=2, save_steps=1)
            trainer = Trainer(llama(), TrainingArguments(**settings), train_dataset=rows)
            # Older releases of transformers cannot read their own file of random states.
            trainer._load_rng_state = lambda _: None
            trainer.train(resumed)
        return files_in(folder)


def run_cases(names):
    torch.use_deterministic_algorithms(REAL_GPU)
    torch.utils.deterministic.fill_uninitialized_memory = False
    outcomes = {}
    for name in names:
        before = is_paging() and moved()[0]
        outcomes[name] = CASES[name]()
        assert not is_paging() or moved()[0] - before > LIMIT, name
    assert not is_paging() or pageweave._library.library().pageweave_validate() == 0
    return outcomes


@functools.cache
def outcomes(conf, names=tuple(CASES)):
    # cuBLAS takes a workspace for each thread, out of the limit.
    small = {"CUBLAS_WORKSPACE_CONFIG": ":16:8"} if REAL_GPU else {}
    found, notices = call(run_cases, names, conf=conf, numerics=True, **small)
    return found, notices


@pytest.mark.parametrize("name", CASES)
def test_the_results_are_bit_equal(name):
    found, notices = outcomes(ALL)
    assert found[name] == outcomes(NATIVE)[0][name]
    assert not notices


def run_with_checked_launches():
    run_cases(CASES)
    return simgpu.counter("launches_checked"), pageweave.stats()["devices"][0]


if not REAL_GPU:

    def test_pytorchs_own_kernels_get_valid_pointers_and_no_address_escapes():
        (checked, device), notices = call(run_with_checked_launches, conf=ALL, card="card:t4")
        assert checked > 3000
        assert not device["peak_host_page_bytes"]
        assert not notices


@pytest.mark.parametrize("cap", ["0", "4M"])
def test_under_any_cap_on_pinning(cap):
    name = "fused_adamw_with_tied_weights"
    assert outcomes(f"{ALL},pinned_limit:{cap}", (name,))[0][name] == outcomes(NATIVE)[0][name]
