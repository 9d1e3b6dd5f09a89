"""QLoRA with bitsandbytes, over two cards. Its kernels cannot run here: no value is checked."""

import torch

import pageweave
import small_llama
from harness import MIB, OURS, in_child
from lean_support import fresh_notices, little_room
from paging import ALL, LIMIT, traffic


@in_child(conf=f"{OURS},lean:on,offload:checkpoints", card="card:t4,devices:2", fresh=True)
def test_a_quantised_model_split_over_two_cards_trains(tmp_path):
    from peft import prepare_model_for_kbit_training
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    small_llama.base_model().save_pretrained(tmp_path)
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1}
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path,
        quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
        device_map=places | {f"model.layers.{index}": min(index, 1) for index in range(3)},
    )
    model = small_llama.with_lora(prepare_model_for_kbit_training(model)).train()
    assert any(type(weight).__name__ == "Params4bit" for weight in model.parameters())
    tokens = small_llama.tokens(0, 128)[None].cuda()
    with little_room(1 << 20), fresh_notices() as said:
        model(input_ids=tokens, labels=tokens).loss.backward()
    assert said[0].endswith("Not applied: nothing")
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    assert {weight.grad.device.index for weight in trained} == {0, 1}
    assert torch.cuda.memory_allocated(1) > 0
    assert pageweave.stats()["offload"]["bytes_to_device"] > 0


@in_child(conf=ALL, card="card:t4", fresh=True)
def test_4_bit_weights_are_not_written_back_and_8_bit_state_is_paged():
    import bitsandbytes as bnb

    def steps(run):
        for _ in range(3):
            with traffic() as bytes_moved:
                run()
        return bytes_moved

    layers = torch.nn.Sequential(
        *(bnb.nn.Linear4bit(1024, 1024, False, torch.float16).cuda() for _ in range(96))
    )
    rows = torch.ones(8, 1024, dtype=torch.float16, device="cuda", requires_grad=True)
    for run in (lambda: layers(rows).sum().backward(), lambda: layers(rows[None, :1].detach())):
        fetched, written = steps(run)
        assert fetched > LIMIT
        assert written < 4 * MIB
    layers = None

    weights = [torch.ones(512, 512, device="cuda", requires_grad=True) for _ in range(24)]
    for each in weights:
        each.grad = torch.ones_like(each)
    fetched, written = steps(bnb.optim.AdamW8bit(weights).step)
    assert LIMIT < fetched <= 60 * MIB
    assert written > LIMIT
    # None of their addresses has escaped, which would take a wait for the GPU at each eviction.
    assert pageweave.stats()["devices"][0]["unmap_calls"] < 100
