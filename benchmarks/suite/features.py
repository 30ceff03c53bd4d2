"""What a request can ask for beyond plain generation. Speculation needs a trained model, so it has SmolLM2."""

import inspect
import shlex
import time
from contextlib import closing
from functools import cache, partial

from benchmarks.models import model_file
from benchmarks.race import Race, each_attention, timed, timer
from benchmarks.rig import RAW, SAMPLING, command
from benchmarks.suite.starting import PROMPT

SMALL, WIDE = "qwen3-q8_0", "gemma3-q8_0"  # the second has the largest vocabulary


@cache
def model_of(rig, name, **options):
    return rig.load(model_file(name), **options)


def beside_plain(work, options, rig):
    """A reply that ends early is scaled to the full length."""
    model, n_new = model_of(rig, WIDE), 23

    def seconds(extra):
        began = time.perf_counter()
        out = model.generate(rig.tokens(1), max_tokens=n_new, **RAW | extra)
        return (time.perf_counter() - began) * n_new / len(out.tokens)

    return Race(work, partial(seconds, options(rig)), bound="plain sampling", limit=partial(seconds, {}), tokens=n_new)


def logits(rig):
    peer = cache(lambda: rig.peer(model_file(WIDE), context=67))
    theirs = each_attention(lambda flash: timed(peer().use(flash).logits, rig.tokens(67), 67))
    ours = model_of(rig, WIDE).logits
    return Race("All logits of 67 tokens", lambda: timed(ours, rig.tokens(67)), "llama.cpp", theirs, tokens=67)


def perplexity(rig):
    path, length, n_chunks = rig.new_folder() / "text", 211, 3
    path.write_text(rig.words(length * n_chunks))

    def theirs():
        """Only as far as the logits."""
        with closing(rig.llama_cpp.BatchedPeer(model_file(SMALL), threads=rig.threads, context=length)) as peer:
            ids = peer.encode(path.read_text())
            for n in range(n_chunks):
                peer.logits(ids[n * length :][:length], length // 2)

    ours = timer(command, "perplexity", model_file(SMALL), path, "--length", length, "--chunks", n_chunks, *rig.flags())
    return Race(f"Perplexity of {n_chunks} chunks of {length}", ours, "llama.cpp", {"": timer(theirs)}, rounds=3)


def embedding(rig, embed=None):
    embed, n_texts = embed or model_of(rig, SMALL).embed, 8  # llama.cpp's pooling aborts unless it divides a step
    peer = cache(lambda: rig.peer(model_file(SMALL), context=64, sequences=n_texts, embeddings=True))

    def texts():
        return [rig.words(11 + 3 * n) for n in range(n_texts)]

    theirs = each_attention(lambda flash: timed(peer().use(flash).embed, texts()))
    return Race(f"{n_texts} texts of 11 to 32 words", lambda: timed(embed, texts()), "llama.cpp's API", theirs)


def run(rig):
    path, n_new = model_file(SMALL), 131

    def theirs(flash):
        with closing(rig.llama_cpp.BatchedPeer(path, threads=rig.threads, context=256, flash_attention=flash)) as peer:
            peer.generate([peer.encode(PROMPT)], n_new - 1, **SAMPLING)

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SAMPLING.items()]
    flags += ["-m", "generate", "--max-tokens", n_new, "--min-p=0", "--ignore-eos", "--no-speculate", *rig.flags()]
    ours, settings = timer(command, "run", path, PROMPT, *flags), each_attention(partial(timed, theirs))
    return Race(f"{n_new} new tokens, with start-up", ours, "llama.cpp", settings, tokens=n_new, rounds=3)


def rewriting(model):
    text = f"```python\n{inspect.getsource(shlex.quote)}```\nRewrite this whole function with the name `escape`."
    return model.template.encode([{"role": "user", "content": text}])


def greedy(model, prompt, n_new):
    return model.generate(prompt, max_tokens=n_new + 1, temperature=0, ignore_eos=True).timings.generate_seconds


def lookup(rig):
    model, n_new = model_of(rig, "135m-q8_0", speculate=True), 53
    prompt = rewriting(model)

    @cache
    def open_peer(n_guesses):
        from llama_cpp import Llama
        from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

        options = {"n_threads": rig.threads, "n_threads_batch": rig.threads, "verbose": False}
        draft = LlamaPromptLookupDecoding(num_pred_tokens=n_guesses) if n_guesses else None
        return Llama(str(model_file("135m-q8_0")), draft_model=draft, **options)

    def theirs(n_guesses):
        next(tokens := open_peer(n_guesses).generate(prompt, temp=0))
        return timed(lambda: [next(tokens) for _ in range(n_new)])

    settings = {f"{n} guesses a step": partial(theirs, n) for n in (0, 3)}
    ours = partial(greedy, model, prompt, n_new)
    return Race("Rewriting a function", ours, "llama-cpp-python", settings, tokens=n_new)


def draft(rig):
    plain, n_new = model_of(rig, "360m-q8_0"), 29
    drafted = model_of(rig, "360m-q8_0", speculate=True, draft=model_file("135m-q4_0"))
    prompt = plain.template.encode([{"role": "user", "content": "Explain how a canal lock works."}])
    ours, theirs = (partial(greedy, model, prompt, n_new) for model in (drafted, plain))
    return Race("SmolLM2-360M, drafted by the 135M", ours, "pronk with no draft", {"": theirs}, tokens=n_new)


_OPTIONS = {
    "greedy": ("The likeliest token", lambda rig: {"temperature": 0}),
    "uncut": ("No top-k or top-p", lambda rig: {"top_k": 0, "top_p": 1}),
    "top-p": ("Top-p alone, over flat logits", lambda rig: {"top_k": 0}),
    "penalties": (
        "Three penalties",
        lambda rig: {"repetition_penalty": 1.1, "presence_penalty": 0.3, "frequency_penalty": 0.2},
    ),
    "logprobs": ("The 19 likeliest tokens", lambda rig: {"logprobs": 19}),
    "stops": ("211 stop strings", lambda rig: {"stop": [rig.words(3) for _ in range(211)]}),
}
GROUPS = [
    {
        **{f"sample/api/{name}": partial(beside_plain, *case) for name, case in _OPTIONS.items()},
        "score/api/logits": logits,
        "score/cli/perplexity": perplexity,
        "embed/api/texts": embedding,
        "generate/cli/qwen3-q8_0": run,
        "speculate/api/lookup": lookup,
        "speculate/api/draft": draft,
    }
]
