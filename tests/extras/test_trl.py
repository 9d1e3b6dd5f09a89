"""offload:checkpoints through TRL's trainers."""

import pytest

import interpreted
import pageweave
import small_llama
from harness import NATIVE, OURS, call


def train(kind, reentrant, folder):
    import trl
    from datasets import Dataset

    text = small_llama.text
    rows = [
        {"text": text(seed)}
        if kind == "SFT"
        else {"prompt": text(seed, 8) + " ", "chosen": text(seed + 9), "rejected": text(seed + 99)}
        for seed in range(4)
    ]
    settings = small_llama.arguments(folder, reentrant, max_steps=2, save_strategy="no")
    trainer = getattr(trl, f"{kind}Trainer")(
        small_llama.with_lora(small_llama.base_model()),
        args=getattr(trl, f"{kind}Config")(**settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=small_llama.tokenizer(),
    )
    before = pageweave.stats()["offload"]["bytes_to_device"]
    trainer.train()
    return small_llama.outcome(trainer), pageweave.stats()["offload"]["bytes_to_device"] - before


RUNS = [(kind, reentrant) for kind in ("SFT", "DPO") for reentrant in (True, False)]


def train_all(folder):
    # Recent releases of TRL compute their loss with Triton.
    interpreted.write_back_only_changes()
    return {run: train(*run, folder) for run in RUNS}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    return [
        call(train_all, folder, conf=conf, card="card:p40,pinned:2M", **interpreted.SETTINGS)[0]
        for conf in (NATIVE, f"{OURS},offload:checkpoints")
    ]


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_results_are_the_same(results, run):
    (expected, _), (got, moved) = (each[run] for each in results)
    assert got == expected
    assert len(set(got[0])) == 2
    assert moved > 0
