"""offload:checkpoints on plain transformers and PEFT, with no edit to the script."""

import sys

import pytest
import torch

import pageweave
import simgpu
import small_llama
from harness import MIB, NATIVE, OURS, call

CHECKPOINTS = f"{OURS},offload:checkpoints"


def train_save_and_resume(folder, reentrant):
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": small_llama.tokens(seed)} for seed in range(8)]
    data = [dict(row, labels=row["input_ids"]) for row in data]
    settings = small_llama.arguments(
        folder, reentrant, max_steps=4, eval_strategy="steps", eval_steps=2, save_steps=2
    )
    outcomes = []
    for resume in (None, str(folder / "checkpoint-2")):
        model = small_llama.with_lora(small_llama.base_model())
        trainer = Trainer(
            model, TrainingArguments(**settings), train_dataset=data, eval_dataset=data[:2]
        )
        trainer.train(resume_from_checkpoint=resume)
        outcomes.append(small_llama.outcome(trainer))
    return outcomes


def both_modes(folder):
    # Nothing here may need it, since it cannot compile for these cards.
    sys.modules["triton"] = None
    results = {}
    for reentrant in (True, False):
        before = pageweave.stats()["offload"]["bytes_to_device"]
        outcomes = train_save_and_resume(folder / str(reentrant), reentrant)
        results[reentrant] = outcomes, pageweave.stats()["offload"]["bytes_to_device"] - before
    return results


@pytest.mark.card
def test_trainer_evaluates_saves_and_resumes_to_the_same_bits(tmp_path):
    settings = {"card": "card:p40", "numerics": True, "fresh": True}
    plain, _ = call(both_modes, tmp_path / "plain", conf=NATIVE, **settings)
    ours, said = call(
        both_modes, tmp_path / "ours", conf=f"{CHECKPOINTS},pinned_limit:2M", **settings
    )
    assert not [line for line in said if "no layer" in line]
    for reentrant in (True, False):
        (whole, resumed), moved = ours[reentrant]
        assert [whole, resumed] == plain[reentrant][0]
        assert len(set(whole[0])) == 6
        assert whole[1] == resumed[1]
        # Six steps, and two layers whose input is no leaf.
        assert (moved, plain[reentrant][1]) == (6 * 2 * 2 * 64 * 256 * 4, 0)


def a_step_without_checkpoints():
    weight = torch.nn.Parameter(torch.ones(4, device="cuda"))
    optimizer = torch.optim.SGD([weight])
    for _ in range(3):
        weight.sum().backward()
        optimizer.step()


def test_a_job_that_makes_no_checkpoint_is_told_once():
    _, [notice] = call(a_step_without_checkpoints, conf=CHECKPOINTS)
    assert "no layer offloaded" in notice


def full_finetune():
    from workloads import finetune

    options = finetune.parse(["--checkpointing=nonreentrant", "--steps=6"])
    longest = max(tokens for tokens, _ in finetune.train(finetune.build(options), options))
    return longest, simgpu.counter("pinned_peak"), pageweave.stats()


@pytest.mark.parametrize("cap", [2048 * MIB, 64 * MIB])
def test_the_full_finetune_holds_little_more_than_its_hidden_states(cap):
    (longest, pinned, stats), said = call(full_finetune, conf=CHECKPOINTS, card=f"pinned:{cap}")
    assert not said
    live = stats["offload"]["peak_stored_bytes"]
    assert live == 27 * 4 * longest * 3072 * 2
    held = pinned + stats["host"]["peak_pageable_bytes"]
    assert live <= held <= 1.05 * live + stats["offload"]["ring_bytes"]
    assert stats["offload"]["late_fetches"] == 6
