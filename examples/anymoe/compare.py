"""The loss of the base, each adapter and the mixture, on replies about subjects that none of them has seen."""

from pathlib import Path

import numpy as np
from topics import BASE, TOPICS, Topic

import pronk

HERE = Path(__file__).parent


def loss(model: pronk.Model, topic: Topic, adapter: str | None) -> float:
    """In nats for each token of the replies."""
    losses = []
    for prompt, reply in topic.conversations(held_out=True):
        asked, answer = model.template.encode([{"role": "user", "content": prompt}]), model.tokenizer.encode(reply)
        logits = model.logits(asked + answer, adapter=adapter)[len(asked) - 1 : -1].astype(np.float64)
        losses += list(np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(answer)), answer])
    return float(np.mean(losses))


def main() -> None:
    base = pronk.load(BASE, adapters={topic.name: HERE / "out" / topic.name for topic in TOPICS})
    mixture = pronk.load(BASE, anymoe=HERE / "anymoe.toml")
    contestants = {"base": (base, None), **{name: (base, name) for name in base.adapters}, "mixture": (mixture, None)}
    print(f"{'':12}", *(f"{topic.name:>12}" for topic in TOPICS))
    for name, (model, adapter) in contestants.items():
        print(f"{name:12}", *(f"{loss(model, topic, adapter):12.3f}" for topic in TOPICS))
    for topic in TOPICS:
        prompt, _ = topic.conversations(held_out=True)[0]
        reply = mixture.chat([{"role": "user", "content": prompt}], temperature=0, max_tokens=40)
        print(f"\n{prompt}\n{reply.text}")


if __name__ == "__main__":
    main()
