"""`pronk serve`, with the clients on the same cores.

llama-cpp-python's server cannot batch, so for several clients the peer is llama.cpp's batched API with no HTTP at all.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial

from benchmarks import servers
from benchmarks.models import model_file
from benchmarks.race import Race, each_attention, timed, timer
from benchmarks.rig import SAMPLING
from benchmarks.server_load import send
from benchmarks.suite.features import embedding
from benchmarks.suite.starting import PROMPT
from benchmarks.suite.text import source_code

MODEL, PEER = "gemma3-q8_0", "llama-cpp-python's server"


def post(port, path, body):
    with closing(send(port, path, body)) as connection:
        response = connection.getresponse()
        answer = response.read()
    if response.status != 200:
        raise RuntimeError(f"{path}: {answer.decode()}")
    return answer


def complete(port, prompt, n_new):
    """A streamed reply of exactly this length."""
    body = {"prompt": prompt, "max_tokens": n_new, "stream": True, "seed": 1, "min_p": 0, **SAMPLING}
    if b'"length"' not in post(port, "/v1/completions", body):
        raise RuntimeError("the reply ended early")


@cache
def ours(rig, name=MODEL, speculate=False):
    flags = rig.flags() if speculate else [*rig.flags(), "--no-speculate"]
    return rig.enter_context(servers.pronk_server(model_file(name), *flags))[0]


@cache
def theirs(rig, flash):
    port, _ = rig.enter_context(servers.llama_cpp_server(model_file(MODEL), rig.threads, flash))
    complete(port, PROMPT, 1)
    return port


def beside_server(rig, work, ask, **options):
    settings = each_attention(lambda flash: timed(ask, theirs(rig, flash)))
    return Race(work, timer(ask, ours(rig)), PEER, settings, **options)


def start(rig):
    def first_answer(server, *arguments):
        with server(model_file(MODEL), *arguments) as (port, _):
            complete(port, PROMPT, 1)

    peer = {"": timer(first_answer, servers.llama_cpp_server, rig.threads, True)}
    return Race("Start, and one token", timer(first_answer, servers.pronk_server, *rig.flags()), PEER, peer, rounds=3)


def first_token(rig):
    def ask(port):
        post(port, "/v1/chat/completions", {"messages": [{"role": "user", "content": rig.words(13)}], "max_tokens": 1})

    return beside_server(rig, "A chat of 13 words, and one token", ask)


def prompt(rig):
    return beside_server(rig, "149 words, and one token", lambda port: complete(port, rig.words(149), 1))


def generation(rig):
    return beside_server(rig, "27 new tokens, streamed", lambda port: complete(port, rig.words(3), 27), tokens=27)


def tokenize(rig):
    text = source_code(211_000)
    for _ in range(2):  # the tokenizer builds its tables only once it needs them
        post(ours(rig), "/tokenize", {"prompt": text})
    peer = {"": lambda: timed(post, theirs(rig, True), "/extras/tokenize", {"input": text})}
    return Race("211 KB", timer(post, ours(rig), "/tokenize", {"prompt": text}), PEER, peer)


def at_once(ask, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(ask, items))


def clients(n_clients, n_new, rig):
    name = "qwen3-q8_0"
    port, open_peer = ours(rig, name), cache(lambda: rig.peer(model_file(name), context=64, sequences=n_clients))

    def over_http():
        body = {"max_tokens": n_new, "stream": True, "ignore_eos": True, "min_p": 0, **SAMPLING}
        at_once(partial(post, port, "/v1/completions"), [body | {"prompt": rig.tokens(1)} for _ in range(n_clients)])

    def in_process(flash):
        """Every step is one batch, even the first."""
        return open_peer().use(flash).generate([rig.tokens(1) for _ in range(n_clients)], n_new, **SAMPLING)[1]

    work = f"{n_new} new tokens streamed to each of {n_clients} clients"
    return Race(work, timer(over_http), "llama.cpp with no HTTP", each_attention(in_process), tokens=n_clients * n_new)


def scores(rig):
    """As lm-evaluation-harness asks. The peer only goes as far as the logits."""
    port, peer = ours(rig, "qwen3-q8_0"), cache(lambda: rig.peer(model_file("qwen3-q8_0"), context=101))
    body = {"max_tokens": 1, "echo": True, "logprobs": 1}
    settings = each_attention(lambda flash: timed(peer().use(flash).logits, rig.tokens(101), 101))

    def over_http():
        post(port, "/v1/completions", body | {"prompt": rig.tokens(101)})

    return Race("Log-probabilities of 101 tokens", timer(over_http), "llama.cpp with no HTTP", settings, tokens=101)


def embeddings(rig):
    port = ours(rig, "qwen3-q8_0")
    return embedding(rig, lambda texts: post(port, "/v1/embeddings", {"input": texts}))


GROUPS = [
    {
        "start/server/gemma3-q8_0": start,
        "prompt/server/short": first_token,
        "prompt/server/long": prompt,
        "generate/server/gemma3-q8_0": generation,
        "tokenize/server/211KB": tokenize,
        "batch/server/11": partial(clients, 11, 17),
        "batch/server/59": partial(clients, 59, 5),
        "score/server/echo": scores,
        "embed/server/texts": embeddings,
    }
]
