"""Requests become steps: scheduling, KV pages, sampling and speculation, over any Runner."""
