"""From logits to tokens and log-probabilities, in compiled kernels."""
