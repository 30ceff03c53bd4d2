"""Train a small LoRA adapter for each topic with PEFT, and write the gates' training rows."""

import csv
import random
import tomllib
from pathlib import Path

import peft
import torch
import transformers
from topics import BASE, TOPICS, Topic

HERE = Path(__file__).parent
STEPS, BATCH_SIZE = 24, 4


def train(topic: Topic, layers: list[int]) -> None:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    targets = ["gate_proj", "up_proj", "down_proj"]  # an expert is a feed-forward, so attention is left alone
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=4, lora_alpha=8, target_modules=targets, layers_to_transform=layers
    )
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), config)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-3)
    rng = random.Random(0)
    for _ in range(STEPS):
        inputs, labels = [], []
        for prompt, reply in rng.sample(topic.conversations(held_out=False), BATCH_SIZE):
            message = [{"role": "user", "content": prompt}]
            asked = tokenizer.apply_chat_template(message, add_generation_prompt=True, return_dict=False)
            answer = [*tokenizer.encode(reply), tokenizer.eos_token_id]
            inputs.append(torch.tensor(asked + answer))
            labels.append(torch.tensor([-100] * len(asked) + answer))
        pad = torch.nn.utils.rnn.pad_sequence
        loss = model(pad(inputs, batch_first=True), labels=pad(labels, batch_first=True, padding_value=-100)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"{topic.name}: final training loss {loss.item():.3f}")
    model.save_pretrained(HERE / "out" / topic.name)


def main() -> None:
    layers = tomllib.loads((HERE / "anymoe.toml").read_text())["anymoe"]["layers"]
    for topic in TOPICS:
        train(topic, layers)
    with (HERE / "out" / "prompts.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["prompt", "expert"])
        for expert, topic in enumerate(TOPICS, 1):  # expert 0 is the base
            writer.writerows([prompt, expert] for prompt, _ in topic.conversations(held_out=False))


if __name__ == "__main__":
    main()
