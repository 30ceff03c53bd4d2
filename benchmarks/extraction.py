"""Documents a second, pulling JSON from short documents under shared instructions: pronk beside llama.cpp.

python -m benchmarks.extraction [MODEL] [--documents 200] [--rounds 5]

Every contestant decodes greedily under the same schema, and each round has fresh documents. `pronk batch` is timed as a
whole process, with its start-up; the others begin with the model loaded and the instructions cached.
"""

import argparse
import ctypes
import json
import sys
import time
from itertools import product
from statistics import median

import llama_cpp as ll
import numpy as np
from llama_cpp.llama_grammar import json_schema_to_gbnf

import pronk
from benchmarks.documents import FIELDS, MAX_TOKENS, SCHEMA, batch_command, generate_many, make_documents, make_messages
from benchmarks.models import model_file
from benchmarks.peer import BatchedPeer, system_info
from pronk.jit.cores import usable_cores

SEQUENCES, CONTEXT = 16, 512


class Extractor(BatchedPeer):
    """Continuous batching, as llama.cpp's server does it: a slot takes the next document as soon as it is free."""

    def __init__(self, path, threads, model):
        super().__init__(path, threads=threads, context=CONTEXT, sequences=SEQUENCES)
        self._template, self._tokenizer = model.template, model.tokenizer
        rules = json_schema_to_gbnf(json.dumps(SCHEMA), list(FIELDS))
        self._grammar = ll.llama_sampler_init_grammar(self._vocab, rules.encode(), b"root")
        self._candidates = np.zeros(self.vocab_size, [("id", np.int32), ("logit", np.float32), ("p", np.float32)])
        self._candidates["id"] = np.arange(self.vocab_size)

    def prepare(self, flash_attention, unified):
        """Put the instructions in every slot. A unified cache holds them once; otherwise each slot has a copy."""
        self._params.kv_unified = unified
        self.clear()
        self.use(flash_attention)
        one, other = (self._template.encode(make_messages(text)) for text in ("A", "B"))
        self._n_shared = next(n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
        self.feed(one[: self._n_shared])
        for slot in range(1, SEQUENCES):
            ll.llama_memory_seq_cp(ll.llama_get_memory(self._context), 0, slot, -1, -1)

    def __call__(self, conversations):
        replies, slots = [[] for _ in conversations], {}
        waiting = list(zip(map(self._template.encode, conversations), replies, strict=True))[::-1]
        while waiting or slots:
            entries, rows = [], {}
            for slot in range(SEQUENCES):
                room = self._params.n_batch - SEQUENCES - len(entries)
                if slot in slots:
                    prompt, reply, _ = slots[slot]
                    entries.append((reply[-1], len(prompt) + len(reply) - 1, slot, True))
                elif waiting and len(waiting[-1][0]) - self._n_shared <= room:
                    prompt, reply = waiting.pop()
                    slots[slot] = prompt, reply, ll.llama_sampler_clone(self._grammar)
                    ll.llama_memory_seq_rm(ll.llama_get_memory(self._context), slot, self._n_shared, -1)
                    entries += [(prompt[n], n, slot, n == len(prompt) - 1) for n in range(self._n_shared, len(prompt))]
                else:
                    continue
                rows[slot] = len(entries) - 1
            self.decode(entries)
            for slot, row in rows.items():
                _, reply, grammar = slots[slot]
                reply.append(token := self._choose(grammar, row))
                # The grammar has one closing brace, so the step that would only yield the end token is saved.
                is_closed = self._tokenizer.token_bytes(token).rstrip().endswith(b"}")
                if is_closed or len(reply) == MAX_TOKENS or ll.llama_vocab_is_eog(self._vocab, token):
                    ll.llama_sampler_free(slots.pop(slot)[2])
        return [self._tokenizer.decode(reply) for reply in replies]

    def _choose(self, grammar, row):
        """The cheap way: ask the grammar about the best token alone, and about all only if it refuses that."""
        logits = np.ctypeslib.as_array(ll.llama_get_logits_ith(self._context, row), (self.vocab_size,))
        best = int(logits.argmax())
        for span in (slice(best, best + 1), slice(None)):
            candidates = self._candidates[span]
            candidates["logit"] = logits[span]
            array = ll.llama_token_data_array(candidates.ctypes.data_as(ll.llama_token_data_p), len(candidates), -1)
            ll.llama_sampler_apply(grammar, ctypes.byref(array))
            if candidates["logit"].max() > -np.inf:
                break
        token = int(candidates["id"][candidates["logit"].argmax()])
        ll.llama_sampler_accept(grammar, token)
        return token


def usual_call(path, threads):
    """It keeps the prefix that a prompt shares with the one before."""
    llama = ll.Llama(str(path), n_ctx=CONTEXT, n_threads=threads, n_threads_batch=threads, verbose=False)
    options = {"response_format": {"type": "json_object", "schema": SCHEMA}, "temperature": 0, "max_tokens": MAX_TOKENS}
    return lambda conversations: [
        llama.create_chat_completion(messages, **options)["choices"][0]["message"]["content"]
        for messages in conversations
    ]


def measure(extract, documents):
    """Documents a second, and the share of fields that are right."""
    began = time.perf_counter()
    texts = extract([messages for messages, _ in documents])
    seconds, n_right = time.perf_counter() - began, 0
    for text, (_, record) in zip(texts, documents, strict=True):
        found = json.loads(text, strict=False) if text.rstrip().endswith("}") else {}
        n_right += sum(found.get(name) == value for name, value in record.items())
    return len(documents) / seconds, n_right / len(documents) / len(FIELDS)


def tune(peer, count):
    rates = {}
    for settings in product((True, False), repeat=2):
        peer.prepare(*settings)
        rates[settings] = measure(peer, list(make_documents(count, "tuning")))[0]
        print(f"llama.cpp, flash attention {settings[0]}, unified cache {settings[1]}: {rates[settings]:.2f} a second")
    peer.prepare(*max(rates, key=rates.get))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="360m-q8_0", type=model_file, help="a GGUF file, or a name")
    parser.add_argument("--documents", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--one-at-a-time", type=int, default=16, metavar="N", help="documents for the usual call (16)")
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()

    model = pronk.load(args.model, threads=args.threads)
    peer = Extractor(args.model, args.threads, model)
    print(system_info())
    tune(peer, min(args.documents, 2 * SEQUENCES))
    contestants = {
        "llama.cpp, batched": (peer, args.documents),
        "pronk, generate_many": (generate_many(model), args.documents),
        "pronk batch": (batch_command(args.model, args.threads), args.documents),
        "llama-cpp-python, one at a time": (usual_call(args.model, args.threads), args.one_at_a_time),
    }
    for extract, _ in contestants.values():
        measure(extract, list(make_documents(1, "warming")))
    results = {name: [] for name in contestants}
    for number in range(args.rounds):
        documents = list(make_documents(args.documents, number))
        for name, (extract, count) in list(contestants.items())[:: -1 if number % 2 else 1]:
            results[name].append(measure(extract, documents[:count]))
            print(f"round {number + 1}, {name}: {results[name][-1][0]:.2f} a second", file=sys.stderr)

    print("| Contestant | Documents a second | Against llama.cpp, batched | Fields right |\n|---|---|---|---|")
    for name, rounds in results.items():
        rates, shares = zip(*rounds, strict=True)
        ratio = median(rate / other for rate, (other, _) in zip(rates, results["llama.cpp, batched"], strict=True))
        print(f"| {name} | {median(rates):.2f} | {ratio:.2f}x | {median(shares):.0%} |")


if __name__ == "__main__":
    main()
