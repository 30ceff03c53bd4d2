"""Model files and the hub: a source becomes settings, named lazy tensors and tokenizer data."""
