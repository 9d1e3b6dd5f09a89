"""pageweave.lean, against the unchanged model."""

import copy
import gc

import pytest
import torch
import transformers

import pageweave
import small_llama
from harness import OURS, Cases, call, in_child

FAMILIES = [
    name
    for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3")
    if hasattr(transformers, f"{name}ForCausalLM")
]
cases = Cases()


def pair(family="Llama", **settings):
    """A model, and a lean copy whose loss takes several chunks."""
    from pageweave import _lean

    _lean.rows_per_chunk = lambda _: 13
    kind = getattr(transformers, f"{family}ForCausalLM")
    config = kind.config_class(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        pad_token_id=0,
        initializer_range=0.3,
        use_cache=False,
        **settings,
    )
    torch.manual_seed(0)
    plain = kind(config).cuda().train()
    return plain, pageweave.lean(copy.deepcopy(plain))


def batch(padded):
    tokens = torch.stack([small_llama.tokens(seed, 20) for seed in range(2)])
    mask = torch.ones_like(tokens)
    if padded:
        mask[0, :4] = mask[1, 15:] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    labels[:, :6] = -100
    return {"input_ids": tokens.cuda(), "attention_mask": mask.cuda(), "labels": labels.cuda()}


def close(got, expected):
    torch.testing.assert_close(got.cpu(), expected.cpu(), rtol=1e-4, atol=1e-5)


def compare(plain, lean, **options):
    for padded in (False, True):
        outputs = [model(**batch(padded), **options) for model in (lean, plain)]
        close(outputs[0].loss, outputs[1].loss)
        for output in outputs:
            output.loss.backward()
    trained = list(zip(lean.parameters(), plain.parameters(), strict=True))
    assert any(mine.grad is not None and mine.grad.any() for mine, _ in trained)
    for mine, theirs in trained:
        if theirs.requires_grad:
            close(mine.grad, theirs.grad)


@cases.add
def every_family_with_tied_and_untied_heads():
    for family in FAMILIES:
        capped = {"final_logit_softcapping": 2.0} if family in ("Gemma2", "Gemma3") else {}
        for tied in (True, False):
            compare(*pair(family, tie_word_embeddings=tied, **capped))


@cases.add
def windows_eager_attention_and_accumulation():
    compare(*pair("Mistral", sliding_window=5))
    compare(*pair(attn_implementation="eager"), num_items_in_batch=77)
    compare(*pair("Gemma2", attn_implementation="eager", attn_logit_softcapping=0.5))


@cases.add
def peft_before_or_after_and_on_the_head():
    from peft import LoraConfig, get_peft_model

    def wrap(model, **settings):
        torch.manual_seed(1)
        lora = LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **settings)
        return get_peft_model(model, lora)

    for settings in ({"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head"]}):
        compare(*(wrap(model, **settings) for model in pair()))
        compare(wrap(pair()[0], **settings), pageweave.lean(wrap(pair()[0], **settings)))


@cases.add
def logits_are_there_for_whoever_reads_them():
    plain, lean = pair()
    inputs = batch(False)
    mine, theirs = lean(**inputs).logits, plain(**inputs).logits
    assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
    for read in (
        lambda logits: logits + 0,
        lambda logits: logits[..., :-1, :].contiguous().argmax(dim=-1),
        lambda logits: logits[..., 3:9] * 1,
        lambda logits: logits.argmax(1),
        lambda logits: torch.cat(logits.detach().float().reshape(-1, 64).split(7, dim=0)),
    ):
        close(read(mine), read(theirs))
    close(lean(**inputs, return_dict=False)[1], theirs)

    torch.optim.SGD(lean.parameters()).zero_grad()
    with torch.no_grad():
        lean.lm_head.weight.add_(1)
    with pytest.raises(RuntimeError, match="before the optimizer's step"):
        mine.sum()


@cases.add
def generate_gets_its_logits():
    prompt = batch(False)["input_ids"]
    plain, lean = (
        model.eval().generate(
            prompt,
            max_new_tokens=4,
            output_logits=True,
            return_dict_in_generate=True,
            use_cache=True,
        )
        for model in pair()
    )
    close(torch.stack(lean.logits), torch.stack(plain.logits))


@cases.add
def trainer_accumulates_and_evaluates():
    import tempfile

    data = [{"input_ids": small_llama.tokens(seed, 20)} for seed in range(8)]
    data = [
        dict(row, labels=row["input_ids"].masked_fill(row["input_ids"] < 20, -100)) for row in data
    ]
    results = []
    for model in pair():
        with tempfile.TemporaryDirectory() as folder:
            settings = small_llama.arguments(
                folder, False, max_steps=2, gradient_accumulation_steps=2, save_strategy="no"
            )
            trainer = transformers.Trainer(
                model,
                transformers.TrainingArguments(**settings | {"optim": "sgd"}),
                train_dataset=data,
                compute_metrics=lambda found: {"top": float(found.predictions.max())},
            )
            trainer.train()
            top = trainer.evaluate(data)["eval_top"]
        losses, weights = small_llama.outcome(trainer)
        results.append(torch.tensor([top, *losses, *weights]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-4)


@cases.add
def other_heads_are_refused_by_name():
    small = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "vocab_size": 300}
    cohere = transformers.CohereForCausalLM(transformers.CohereConfig(intermediate_size=8, **small))

    class Scaled(transformers.LlamaForCausalLM):
        pass

    own_loss = pair()[0]
    own_loss._loss_function = lambda *_, **__: 0
    for model in (cohere, Scaled(own_loss.config), own_loss, torch.nn.Linear(1, 1)):
        with pytest.raises(ValueError, match=f"cannot be used on {type(model).__name__}"):
            pageweave.lean(model)


@pytest.mark.card
@pytest.mark.parametrize("case", cases.names())
def test_lean(case):
    cases.check(case, card="card:p40", numerics=True)


@pytest.mark.two_cards
@in_child(card="card:p40,devices:2", numerics=True)
def test_logits_move_between_cards_uncomputed_and_are_gathered_with_their_gradient():
    from accelerate.utils import send_to_device

    outputs, models = [], pair()
    for model in models:
        moved = send_to_device(model(**batch(False)), 1).logits
        assert moved.device.index == 1
        assert (type(moved) is torch.Tensor) == (model is models[0])
        outputs.append(torch.nn.parallel.gather([moved, model(**batch(True)).logits], 0))
        outputs[-1].square().mean().backward()
    close(*outputs)
    close(*(model.lm_head.weight.grad for model in models))


def train_long(tokens, **settings):
    from workloads import long_context

    try:
        long_context.train(tokens, **settings)
    except torch.cuda.OutOfMemoryError as error:
        return str(error)
    return None


def follow_the_advice():
    text = train_long(10000, attention="eager")
    assert "attention matrices" in text
    assert "pageweave.lean(model)" in text
    gc.collect()
    text = train_long(20000, repeat_heads=True)
    assert "logits over the whole vocabulary. pageweave.lean(model)" in text
    gc.collect()
    assert train_long(20000, attention="eager", lean=True) is None


@pytest.mark.since(2, 5)
def test_the_error_names_attention_or_logits_and_lean_cures_both():
    call(follow_the_advice, card="card:p40")


@pytest.mark.since(2, 5)
@in_child(conf=f"{OURS},offload:checkpoints,host_limit:16G", card="card:p40,pinned:2G")
def test_70000_tokens_train_on_a_p40():
    assert train_long(70000, lean=True) is None
    assert pageweave.stats()["offload"]["peak_stored_bytes"] >= 27 * 70000 * 3072 * 2
