"""Whole jobs under offload:all with PyTorch's real CUDA code. No launch may be a hazard."""

import functools

import pytest
import torch

import simgpu
import small_llama
from checked_jobs import llama, run_in_half

WIDTH = 1024
without_host_pages_too = pytest.mark.parametrize("card", ["", "host_pages:off"])


def trainer_job(folder):
    from transformers import Trainer, TrainingArguments

    rows = [dict.fromkeys(("input_ids", "labels"), small_llama.tokens(n, 128)) for n in range(8)]

    def job():
        settings = small_llama.arguments(folder, False, max_steps=3, save_steps=2, eval_steps=2)
        arguments = TrainingArguments(**settings, eval_strategy="steps")
        trainer = Trainer(llama(), arguments, train_dataset=rows, eval_dataset=rows[:2])
        assert trainer.train().global_step == 3

    return job


@without_host_pages_too
def test_a_trainer_that_evaluates_and_saves(card, tmp_path):
    run_in_half(trainer_job, tmp_path, card=card)


def blocks(count):
    with torch.device("cuda"):
        parts = [
            (torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU())
            for _ in range(count)
        ]
    return torch.nn.Sequential(*(torch.nn.Sequential(*each) for each in parts))


def train(model, forward):
    optimizer = torch.optim.AdamW(model.parameters())
    # A graph is warmed up in the first step, recorded in the second, and replayed from then on.
    for step in range(4):
        forward(torch.ones(256, WIDTH, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if not step:
            # The compiler's autotuning takes 256 MB, which is no part of the job's size.
            torch.cuda.reset_peak_memory_stats()


def compiled_job():
    def job():
        model = blocks(10)
        train(model, torch.compile(model, fullgraph=True))

    return job


def graphed_job():
    """What a graph uses must fit, so only the last of the blocks is compiled."""
    from torch._dynamo.utils import counters

    def job():
        model = blocks(16)
        last = torch.compile(model[-1], fullgraph=True, mode="reduce-overhead")
        before = simgpu.counter("cuGraphLaunch")
        train(model, lambda rows: last(model[:-1](rows)))
        assert simgpu.counter("cuGraphLaunch") - before >= 4
        assert not counters["inductor"]["cudagraph_skips"]
        torch.compiler.reset()

    return job


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inductor")
    return {"TORCHINDUCTOR_COMPILE_THREADS": 1, "TORCHINDUCTOR_CACHE_DIR": folder}


@pytest.mark.parametrize("job", [compiled_job, graphed_job])
def test_a_compiled_model(job, compiler):
    """Without host pages, so that addresses that escape would end the job."""
    run_in_half(job, card="host_pages:off", **compiler)


def custom_operator_job():
    from random_programs import raw_copy, rewrite

    def masked(rows, weight):
        """Takes its addresses, allocates, and then has a copy and a Triton kernel use them."""
        source = weight.data_ptr()
        result, scratch = torch.empty_like(rows), torch.empty_like(weight)
        raw_copy(scratch.data_ptr(), source, weight.nbytes)
        rewrite[(scratch.numel() // 1024,)](scratch.view(torch.int32), 1024)
        return torch.mm(rows, scratch, out=result)

    def backward(context, gradient):
        rows, weight = context.saved_tensors
        return torch.ops.checked.masked(gradient, weight), rows.T @ gradient

    operator = torch.library.custom_op(
        "checked::masked", masked, mutates_args=(), schema="(Tensor rows, Tensor weight) -> Tensor"
    )
    operator.register_autograd(
        backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
    )

    def job():
        weights = torch.nn.ParameterList(torch.ones(WIDTH, WIDTH, device="cuda") for _ in range(10))
        train(weights, lambda rows: functools.reduce(operator, weights, rows))

    return job


@pytest.mark.since(2, 4)
@without_host_pages_too
def test_a_custom_operator(card):
    run_in_half(custom_operator_job, card=card)
