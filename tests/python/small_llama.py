"""A Llama small enough to train with real numerics, and what transformers' trainers need."""

import torch

WORDS = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{number}" for number in range(60))]


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        model_input_names=["input_ids", "attention_mask"],
    )


def base_model(width=256):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        num_hidden_layers=3,
        hidden_size=width,
        intermediate_size=64,
        num_attention_heads=4,
        num_key_value_heads=4,
        vocab_size=len(WORDS),
        pad_token_id=0,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(
        r=4, target_modules=["q_proj", "down_proj"], lora_dropout=0.1, task_type="CAUSAL_LM"
    )
    model.enable_input_require_grads()
    return get_peft_model(model, lora)


def tokens(seed, count=64):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(4, len(WORDS), (count,), generator=generator)


def text(seed, count=64):
    return " ".join(WORDS[token] for token in tokens(seed, count))


def arguments(folder, reentrant, **more):
    return {
        "output_dir": str(folder),
        "per_device_train_batch_size": 2,
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": reentrant},
        "learning_rate": 1e-2,
        "optim": "adamw_torch",
        "bf16": False,
        "logging_steps": 1,
        "report_to": [],
        "disable_tqdm": True,
        **more,
    }


def outcome(trainer):
    """Every logged loss, and the trained weights."""
    history = trainer.state.log_history
    losses = [entry[key] for entry in history for key in ("loss", "eval_loss") if key in entry]
    weights = [
        weight.detach().cpu() for weight in trainer.model.parameters() if weight.requires_grad
    ]
    return losses, torch.cat([weight.flatten() for weight in weights]).tolist()
