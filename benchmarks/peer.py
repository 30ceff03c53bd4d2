"""llama.cpp at its best: through its own batched decoding and its own samplers."""

import ctypes
import time

import llama_cpp as ll
import numpy as np

_QUIET = ll.llama_log_callback(lambda *_: None)
_STEP_TOKENS = 512


class BatchedPeer:
    def __init__(self, path, *, threads, context, sequences=1, flash_attention=True):
        """`context` is for each sequence."""
        ll.llama_log_set(_QUIET, None)
        ll.llama_backend_init()
        self._model = ll.llama_model_load_from_file(str(path).encode(), ll.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        self.vocab_size = ll.llama_vocab_n_tokens(ll.llama_model_get_vocab(self._model))
        self._params = params = ll.llama_context_default_params()
        params.n_ctx, params.n_seq_max = -(-context // 256) * 256 * sequences, sequences
        params.n_batch = params.n_ubatch = _STEP_TOKENS
        params.n_threads = params.n_threads_batch = threads
        self._batch, self._context = ll.llama_batch_init(_STEP_TOKENS, 0, 1), None
        self.reset(flash_attention)

    def reset(self, flash_attention):
        """A fresh, empty context over the same weights."""
        if self._context:
            ll.llama_free(self._context)
        self._params.flash_attn_type = int(flash_attention)
        self._context = ll.llama_init_from_model(self._model, self._params)

    def close(self):
        ll.llama_batch_free(self._batch)
        ll.llama_free(self._context)
        ll.llama_model_free(self._model)

    def decode(self, entries):
        """Run (token, position, sequence, wants logits) entries as one step."""
        batch = self._batch
        batch.n_tokens = len(entries)
        for n, (batch.token[n], batch.pos[n], batch.seq_id[n][0], batch.logits[n]) in enumerate(entries):
            batch.n_seq_id[n] = 1
        if ll.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")

    def feed(self, tokens, start=0, sequence=0):
        """Replace the sequence from position `start` on. The last token's logits are then ready."""
        ll.llama_memory_seq_rm(ll.llama_get_memory(self._context), sequence, start, -1)
        entries = [(token, start + n, sequence, n == len(tokens) - 1) for n, token in enumerate(tokens)]
        for first in range(0, len(entries), _STEP_TOKENS):
            self.decode(entries[first : first + _STEP_TOKENS])

    def logits(self, tokens, last):
        ll.llama_memory_clear(ll.llama_get_memory(self._context), True)
        self.decode([(token, n, 0, n >= len(tokens) - last) for n, token in enumerate(tokens)])
        rows = ctypes.cast(ll.llama_get_logits(self._context), ctypes.POINTER(ctypes.c_float))
        return np.ctypeslib.as_array(rows, (last, self.vocab_size)).copy()

    def generate(self, prompts, n_new, *, start=0, temperature, top_k, top_p):
        """Seconds for the prompts, up to their first tokens, and for `n_new` further tokens of each."""
        sampler = ll.llama_sampler_chain_init(ll.llama_sampler_chain_default_params())
        stages = [ll.llama_sampler_init_top_k(top_k), ll.llama_sampler_init_top_p(top_p, 1)]
        stages += [ll.llama_sampler_init_temp(temperature), ll.llama_sampler_init_dist(1)]
        for stage in stages:
            ll.llama_sampler_chain_add(sampler, stage)
        began, tokens = time.perf_counter(), []
        for sequence, prompt in enumerate(prompts):
            self.feed(prompt[start:], start, sequence)
            tokens.append(ll.llama_sampler_sample(sampler, self._context, -1))
        prompted = time.perf_counter()
        for step in range(n_new):
            self.decode([(token, len(prompts[n]) + step, n, True) for n, token in enumerate(tokens)])
            tokens = [ll.llama_sampler_sample(sampler, self._context, n) for n in range(len(tokens))]
        ended = time.perf_counter()
        ll.llama_sampler_free(sampler)
        return prompted - began, ended - prompted


def system_info():
    return ll.llama_print_system_info().decode()
