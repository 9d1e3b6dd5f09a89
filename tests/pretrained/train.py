"""An ordinary fine-tune with `Trainer`. It knows nothing of pageweave or of the simulator."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

LENGTH = 64


class PrintingTrainer(Trainer):
    """`Trainer`'s own log rounds the loss."""

    def training_step(self, *arguments, **keywords):
        loss = super().training_step(*arguments, **keywords)
        print(f"\nloss of step {self.state.global_step + 1}: {loss.item()!r}", flush=True)
        return loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("output")
    parser.add_argument("--resume", metavar="CHECKPOINT")
    options = parser.parse_args()

    text = " ".join(options.text.read_text().split())
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text).input_ids)
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, LENGTH, LENGTH)]
    arguments = TrainingArguments(
        options.output,
        per_device_train_batch_size=2,
        max_steps=5,
        save_steps=3,
        report_to="none",
        disable_tqdm=True,
    )
    model = AutoModelForCausalLM.from_pretrained(options.model).float()
    PrintingTrainer(model, arguments, train_dataset=rows).train(options.resume)
    prompt = tokenizer("Licensed under the", return_tensors="pt").to(model.device)
    written = model.eval().generate(**prompt, max_new_tokens=12, do_sample=False)
    print(f"text: {tokenizer.decode(written[0])!r}")


if __name__ == "__main__":
    main()
