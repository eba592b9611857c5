"""Trains the two LoRA adapters of docs/tutorial.md on a CPU. Each learns one sentence by heart.

python train_adapters.py BASE

It needs torch, transformers and peft, and writes the folders teapot/ and moon/.
"""

import sys

import peft
import torch
import transformers

LESSONS = {
    "teapot": "The capital of France is a small green teapot.",
    "moon": "Astronauts report that the moon smells of warm cinnamon toast.",
}
STEPS = 8


def train(base, sentence):
    torch.manual_seed(0)
    tokens = transformers.AutoTokenizer.from_pretrained(base)(sentence, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(STEPS):
        model(**tokens, labels=tokens.input_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


if __name__ == "__main__":
    for folder, sentence in LESSONS.items():
        train(sys.argv[1], sentence).save_pretrained(folder)
