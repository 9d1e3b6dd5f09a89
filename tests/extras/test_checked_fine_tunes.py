"""QLoRA and Unsloth under offload:all with their real kernels. No launch may be a hazard."""

import pytest
import torch

import small_llama
from checked_jobs import llama, run_in_half

LAYERS = 24
UNSLOTH = {
    "UNSLOTH_DISABLE_STATISTICS": 1,
    # It would compile the layers, which takes a minute, and leave its own kernels out.
    "UNSLOTH_COMPILE_DISABLE": 1,
    # Its fused loss takes sizes from values, which are not computed here. This is its Triton loss.
    "UNSLOTH_RETURN_LOGITS": 1,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("model")
    llama(LAYERS).half().save_pretrained(made / "llama")
    small_llama.tokenizer().save_pretrained(made / "llama")
    return made


def train(model):
    import bitsandbytes as bnb

    optimizer = bnb.optim.AdamW8bit([each for each in model.parameters() if each.requires_grad])
    for step in range(2):
        tokens = small_llama.tokens(step, 128)[None].cuda()
        with torch.autocast("cuda", torch.float16):
            loss = model.train()(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert any(type(weight).__name__ == "Params4bit" for weight in model.parameters())
    assert any(state["state1"].dtype == torch.uint8 for state in optimizer.state.values())


def qlora_job():
    from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    def job():
        quantization = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.float16,
        )
        model = AutoModelForCausalLM.from_pretrained(
            "llama", quantization_config=quantization, device_map={"": 0}
        )
        lora = LoraConfig(r=64, target_modules="all-linear")
        train(get_peft_model(prepare_model_for_kbit_training(model), lora))

    return job


def unsloth_job():
    from unsloth import FastLanguageModel

    def job():
        model, _ = FastLanguageModel.from_pretrained(
            "llama", max_seq_length=128, load_in_4bit=True, dtype=torch.float16
        )
        train(FastLanguageModel.get_peft_model(model, r=64, use_gradient_checkpointing="unsloth"))

    return job


@pytest.mark.parametrize("job", [qlora_job, unsloth_job])
def test_a_quantised_fine_tune(job, folder):
    """Without host pages, so that addresses that escape would end the job."""
    run_in_half(
        job,
        card="host_pages:off",
        cwd=folder,
        fresh=True,
        **(UNSLOTH if job is unsloth_job else {}),
    )
