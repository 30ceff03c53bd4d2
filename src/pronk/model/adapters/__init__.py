"""One base model, many fine-tunes: LoRA, X-LoRA and AnyMoE."""
