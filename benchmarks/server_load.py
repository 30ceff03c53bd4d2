"""Put load on `pronk serve`, on loopback.

    python -m benchmarks.server_load rate MODEL --clients 16    tokens a second, against the Python API's
    python -m benchmarks.server_load stall MODEL                the gaps in other streams while a long prompt arrives
    python -m benchmarks.server_load soak MODEL --seconds 600   64 mixed clients that disconnect at random

With --peer PORT, `rate` also measures another OpenAI server that is listening on this machine.
"""

import argparse
import json
import random
import re
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from itertools import pairwise

import numpy as np
import psutil

import pronk
from benchmarks.servers import pronk_server

WORDS = ["the", "a", "of", "and", "to", "in", "is", "was", "he", "she", "it", "on", "at", "by", "day", "man", "way"]


def send(port, path, body=None):
    connection = HTTPConnection("127.0.0.1", port, timeout=600)
    connection.request("POST" if body else "GET", path, body and json.dumps(body), {"Content-Type": "application/json"})
    return connection


def fresh_prompt(n_words):
    return " ".join(random.choices(WORDS, k=n_words))


def stream(port, prompt, n_tokens, arrivals=None, done=None):
    """The number of tokens. `arrivals` gets the time of each event, until `done` is set."""
    body = {"prompt": prompt, "max_tokens": n_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    with closing(send(port, "/v1/completions", body | {"stream_options": {"include_usage": True}})) as connection:
        response, events = connection.getresponse(), []
        assert response.status == 200, response.read()
        for line in response:
            if line.startswith(b"data: {"):
                events.append(json.loads(line[6:]))
                if arrivals is not None:
                    arrivals.append(time.perf_counter())
            if done and done.is_set():
                break
    return events[-1]["usage"]["completion_tokens"] if events[-1].get("usage") else len(events) - 1


def rate(args):
    with pronk.load(args.model, speculate=False) as model, pronk_server(args.model, "--no-speculate") as (port, _):
        options = {"max_tokens": args.tokens, "temperature": 0, "ignore_eos": True}

        def over_http(port):
            return lambda prompts: sum(pool.map(lambda prompt: stream(port, prompt, args.tokens), prompts))

        contestants = {
            "API": lambda prompts: sum(
                len(out.tokens) for out in model.generate_many(prompts, progress=False, **options)
            ),
            "server": over_http(port),
            **({"peer": over_http(args.peer)} if args.peer else {}),
        }
        rates = {name: [] for name in contestants}
        with ThreadPoolExecutor(args.clients) as pool:
            for _ in range(1 + args.rounds):
                for name, run in contestants.items():
                    started = time.perf_counter()
                    n_tokens = run([fresh_prompt(16) for _ in range(args.clients)])
                    rates[name].append(n_tokens / (time.perf_counter() - started))
    for name, values in rates.items():  # the first round warms up
        ratios = np.divide(values, rates["API"])[1:]
        share = f"{np.median(ratios):.1%} of the API's ({ratios.min():.1%} to {ratios.max():.1%})"
        print(f"{name}: {statistics.median(values[1:]):.1f} tokens/s, {share}")


def percentiles(seconds):
    return "p50 {:.0f} ms, p99 {:.0f} ms".format(*1000 * np.percentile(seconds, [50, 99]))


def stall(args):
    with pronk_server(args.model, "--no-speculate") as (port, _), ThreadPoolExecutor(args.clients + 1) as pool:

        def first_token(n_words):
            started, arrivals = time.perf_counter(), []
            stream(port, fresh_prompt(n_words), 1, arrivals)
            return arrivals[0] - started

        first_token(16)
        streams, done = [[] for _ in range(args.clients)], threading.Event()
        for arrivals in streams:
            pool.submit(stream, port, fresh_prompt(16), 100_000, arrivals, done)
        while not all(streams):
            time.sleep(0.05)
        for name, work in [("no long prompt", lambda: time.sleep(3)), ("long prompt", lambda: first_token(args.long))]:
            started, busy, waits = time.perf_counter(), pool.submit(work), []
            while not busy.done():
                time.sleep(0.2)
                waits.append(first_token(16))
            gaps = [b - a for times in streams for a, b in pairwise(times.copy()) if b > started]
            print(f"{name}: between tokens {percentiles(gaps)}; a short request's first token {percentiles(waits)}")
        print(f"the long prompt's first token: {busy.result():.1f} s")
        done.set()


def mixed_requests():
    """Seeded requests in every dialect."""
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    for seed in range(48):
        text, limit, common = (
            fresh_prompt(random.choice([4, 16, 100])),
            random.choice([4, 12, 24]),
            {"seed": seed, "temperature": 0.8},
        )
        chat = {"messages": [{"role": "user", "content": text}], "max_tokens": limit, **common}
        path, body = [
            ("/v1/completions", {"prompt": text, "max_tokens": limit, "n": 2, **common}),
            ("/v1/chat/completions", chat),
            ("/v1/chat/completions", chat | {"grammar": {"type": "json_schema", "value": schema}}),
            ("/v1/messages", chat),
            ("/v1/responses", {"input": text, "max_output_tokens": limit, "store": False, **common}),
            ("/completion", {"prompt": text, "n_predict": limit, **common}),
        ][seed % 6]
        yield path, body | {"stream": seed % 12 < 6}


def words_of(response):
    """The generated text of an answer in any dialect, streamed or not, with the samples kept apart."""
    raw, texts = response.read().decode(), {}
    assert '"error":{' not in raw, raw
    for line in raw.splitlines():
        index = re.search(r'"index":(\d+)', line)
        found = "".join(re.findall(r'"(?:text|content|delta)":"((?:[^"\\]|\\.)*)"', line))
        texts[index and index[1]] = texts.get(index and index[1], "") + found
    return texts


def soak(args):
    requests, outcomes, memory = list(mixed_requests()), [], []
    with pronk_server(args.model) as (port, process), ThreadPoolExecutor(64) as pool:

        def ask(number, patience=None):
            with closing(send(port, *requests[number])) as connection:
                if patience is not None:
                    time.sleep(patience)
                    return "disconnected"
                response = connection.getresponse()
                return words_of(response) if response.status == 200 else f"status {response.status}"

        def client():
            while time.monotonic() < deadline:
                number = random.randrange(len(requests))
                answer = ask(number, random.uniform(0, 3) if random.random() < 0.25 else None)
                outcomes.append(
                    answer if isinstance(answer, str) else "same" if answer == alone[number] else "DIFFERENT"
                )

        alone = [ask(number) for number in range(len(requests))]
        assert sum(isinstance(answer, dict) and any(answer.values()) for answer in alone) > 40
        deadline, clients = time.monotonic() + args.seconds, []
        clients += [pool.submit(client) for _ in range(64)]
        for _ in range(10):
            time.sleep(args.seconds / 10)
            memory.append(psutil.Process(process.pid).memory_info().rss >> 20)
        for each in clients:
            each.result()
        time.sleep(1)
        with closing(send(port, "/metrics")) as connection:
            metrics = connection.getresponse().read().decode()
    held = {
        name: float(n)
        for name, n in re.findall(r"(?m)^pronk_(pages_in_use|running|queued|queue_places)\S* (\S+)", metrics)
    }
    print(f"answers: {dict(Counter(outcomes))}\nheld at the end: {held}\nresident MiB, each tenth of the run: {memory}")
    sys.exit(any(held.values()) or not set(outcomes) <= {"same", "disconnected", "status 429"})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test", choices=["rate", "stall", "soak"])
    parser.add_argument("model")
    for name, default in {"clients": 1, "tokens": 128, "rounds": 5, "long": 2000, "seconds": 600, "peer": None}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    {"rate": rate, "stall": stall, "soak": soak}[args.test](args)


if __name__ == "__main__":
    main()
