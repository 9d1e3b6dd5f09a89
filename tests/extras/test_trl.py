"""offload:checkpoints and lean through TRL's trainers."""

import pytest
import torch

import pageweave
import small_llama
from harness import NATIVE, OURS, call

# One worker takes them all, or each would train for its own `results`.
pytestmark = pytest.mark.xdist_group("trl")


def train(kind, reentrant, folder, change=lambda model: model, **more):
    import trl
    from datasets import Dataset

    text = small_llama.text
    rows = [
        {"text": text(seed)}
        if kind == "SFT"
        else {"prompt": text(seed, 8) + " ", "chosen": text(seed + 9), "rejected": text(seed + 99)}
        for seed in range(4)
    ]
    settings = small_llama.arguments(folder, reentrant, max_steps=2, save_strategy="no", **more)
    trainer = getattr(trl, f"{kind}Trainer")(
        small_llama.with_lora(change(small_llama.base_model())),
        args=getattr(trl, f"{kind}Config")(**settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=small_llama.tokenizer(),
    )
    before = pageweave.stats()["offload"]["bytes_to_device"]
    trainer.train()
    return small_llama.outcome(trainer), pageweave.stats()["offload"]["bytes_to_device"] - before


RUNS = [(kind, reentrant) for kind in ("SFT", "DPO") for reentrant in (True, False)]


def train_all(folder):
    import trl

    outcomes = {run: train(*run, folder) for run in RUNS}
    # Recent releases chunk the loss themselves, unless told otherwise.
    own_chunks = "loss_type" in trl.SFTConfig.__dataclass_fields__
    lean = torch.cuda.get_allocator_backend() == "pageweave"
    change = pageweave.lean if lean else lambda model: model
    outcomes["lean"] = [
        train("SFT", False, folder, change, optim="sgd", **more)[0]
        for more in ([{}, {"loss_type": "nll"}] if own_chunks else [{}])
    ]
    return outcomes


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    return [
        call(train_all, folder, conf=conf, card="card:p40,pinned:2M", numerics=True, fresh=True)[0]
        for conf in (NATIVE, f"{OURS},offload:checkpoints")
    ]


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_results_are_the_same(results, run):
    (expected, _), (got, moved) = (each[run] for each in results)
    assert got == expected
    assert len(set(got[0])) == 2
    assert moved > 0


def test_lean_changes_only_rounding(results):
    for expected, got in zip(*(each["lean"] for each in results), strict=True):
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=2e-4)
