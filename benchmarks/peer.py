"""llama.cpp at its best: through its own batched decoding and its own samplers."""

import ctypes
import time

import llama_cpp as ll
import numpy as np

_QUIET = ll.llama_log_callback(lambda *_: None)
_STEP_TOKENS = 512

ll.llama_log_set(_QUIET, None)
ll.llama_backend_init()


class Vocabulary:
    """`options` are fields of llama.cpp's model parameters."""

    def __init__(self, path, vocab_only=True, **options):
        params = ll.llama_model_default_params()
        for name, value in {"vocab_only": vocab_only, **options}.items():
            setattr(params, name, value)
        self._model = ll.llama_model_load_from_file(str(path).encode(), params)
        if not self._model:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        self._vocab = ll.llama_model_get_vocab(self._model)
        self.vocab_size = ll.llama_vocab_n_tokens(self._vocab)

    def close(self):
        ll.llama_model_free(self._model)

    def encode(self, text):
        raw = text.encode()
        ids = np.empty(len(raw) + 1, np.int32)
        count = ll.llama_tokenize(
            self._vocab, raw, len(raw), ids.ctypes.data_as(ll.llama_token_p), len(ids), False, True
        )
        return ids[:count].tolist()


class BatchedPeer(Vocabulary):
    def __init__(
        self, path, *, threads, context, sequences=1, flash_attention=True, repack=True, lora=None, embeddings=False
    ):
        """`context` is for each sequence. Repacking the weights slows loading, and speeds up the rest."""
        super().__init__(path, vocab_only=False, use_extra_bufts=repack)
        self._lora = lora and ll.llama_adapter_lora_init(self._model, str(lora).encode())
        if lora and not self._lora:
            raise RuntimeError(f"llama.cpp cannot load {lora}")
        self._params = params = ll.llama_context_default_params()
        params.n_ctx, params.n_seq_max = -(-context // 256) * 256 * sequences, sequences
        params.n_batch = params.n_ubatch = _STEP_TOKENS
        params.n_threads = params.n_threads_batch = threads
        params.swa_full = False  # as in llama.cpp's own programs
        if embeddings:
            params.embeddings, params.pooling_type, params.kv_unified = True, ll.LLAMA_POOLING_TYPE_MEAN, True
        self._batch, self._contexts = ll.llama_batch_init(_STEP_TOKENS, 0, 1), {}
        self.use(flash_attention)

    def use(self, flash_attention):
        """Each setting has a context of its own over the same weights."""
        if flash_attention not in self._contexts:
            self._params.flash_attn_type = int(flash_attention)
            context = self._contexts[flash_attention] = ll.llama_init_from_model(self._model, self._params)
            if self._lora:
                ll.llama_set_adapters_lora(
                    context, (ll.llama_adapter_lora_p_ctypes * 1)(self._lora), 1, (ctypes.c_float * 1)(1)
                )
        self._context = self._contexts[flash_attention]
        return self

    def clear(self):
        while self._contexts:
            ll.llama_free(self._contexts.popitem()[1])

    def close(self):
        ll.llama_batch_free(self._batch)
        self.clear()
        super().close()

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

    def embed(self, texts):
        """As one step."""
        ll.llama_memory_clear(ll.llama_get_memory(self._context), False)
        self.decode(
            [(token, at, n, True) for n, text in enumerate(texts) for at, token in enumerate(self.encode(text))]
        )
        return [ll.llama_get_embeddings_seq(self._context, n) for n in range(len(texts))]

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


def quantize(source, target, mix, importance=None, threads=1):
    """`importance` is by (role, layer, expert)."""
    params = ll.llama_model_quantize_default_params()
    params.ftype, params.nthread = mix.file_type, threads
    if importance:
        entries = (ll.llama_model_imatrix_data * (len(importance) + 1))()  # the last, all null, ends the list
        for entry, ((role, layer, _), values) in zip(entries, importance.items(), strict=False):
            entry.name = b"token_embd.weight" if layer is None else f"blk.{layer}.{role}.weight".encode()
            entry.data, entry.size = values.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), len(values)
        params.imatrix = entries
    if ll.llama_model_quantize(bytes(source), bytes(target), params):
        raise RuntimeError(f"llama.cpp could not make {mix.name}")


def system_info():
    return ll.llama_print_system_info().decode()
