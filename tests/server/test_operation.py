"""Access, limits, cancellation, monitoring and shutdown."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from pronk.cli import main
from pronk.server.config import ServerConfig
from pronk.server.guard import Guard
from tests.server.process import KEY, serve, wait_until
from tests.shared import smollm2

TEXT = "/v1/completions"
ENDLESS = {"prompt": "Once upon a time", "ignore_eos": True}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"X-Api-Key": None}, 401),
        ({"X-Api-Key": "wrong-é"}, 401),
        ({"X-Api-Key": None, "Authorization": f"Bearer {KEY}"}, 200),
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "box.example"}, 200),
        ({"Host": "evil.example"}, 403),
        ({"Host": "localhost.evil.example"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "https://friend.example"}, 200),
        ({"Origin": "https://evil.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_who_is_let_in(tiny, headers, status):
    assert tiny.call(TEXT, {"prompt": "a", "max_tokens": 1}, headers).status == status


@pytest.mark.parametrize(
    ("access", "host", "admitted"),
    [
        ({"no_auth": True}, "192.0.2.1", True),
        ({"no_auth": True}, "a.example", False),
        ({"api_key": KEY}, "a.example", True),
    ],
)
def test_names_on_a_network(access, host, admitted):
    scope = {"path": "/health", "headers": [(b"host", host.encode())]}
    assert (Guard(None, ServerConfig(host="0.0.0.0", **access)).objection(scope) is None) == admitted


def test_only_an_allowed_origin_passes_a_preflight(tiny):
    for origin, allowed in [("https://friend.example", "https://friend.example"), ("https://evil.example", None)]:
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST", "X-Api-Key": None}
        assert tiny.call(TEXT, None, headers, "OPTIONS").headers["Access-Control-Allow-Origin"] == allowed


def test_pages_need_no_key_and_no_outside_host(tiny):
    for path in ("/", "/docs"):
        page = tiny.call(path, None, {"X-Api-Key": None})
        assert page.status == 200 and "default-src 'none'" in page.headers["Content-Security-Policy"]
        assert not re.search(r"""(src|href)=["']?(https?:)?//""", page.text)
    assert "max_completion_tokens" in page.text
    assert tiny.call("/page/../app.py").status == tiny.call("/nowhere").status == 404
    assert tiny.call("/metrics", None, {"X-Api-Key": None}).status == 401


def test_unsafe_or_impossible_settings_are_refused_before_loading(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, cause in [
            (["--host", "0.0.0.0"], "--api-key"),
            (["--api-key", ""], "API key"),
            (["--port", str(taken.getsockname()[1])], "cannot listen"),
        ]:
            assert main(["serve", "./no-model", *flags]) == 1
            assert cause in capsys.readouterr().err


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_the_work(smol, stream):
    before = smol.metric("generated_tokens_total")
    connection = smol.send(TEXT, ENDLESS | {"stream": stream})
    wait_until(lambda: smol.metric("generated_tokens_total") > before)
    connection.close()
    wait_until(lambda: not any(map(smol.metric, ("running", "queued", "pages_in_use", "queue_places"))))
    assert smol.metric("generated_tokens_total") - before < 1000  # of 8,000


def test_seeded_answers_do_not_depend_on_company(tiny):
    def ask(seed):
        body = {"model": ("llama", "tuned", "coder")[seed % 3], "prompt": "a" * seed, "seed": seed, "max_tokens": 40}
        return "".join(event["choices"][0]["text"] for event in tiny.call(TEXT, body | {"stream": True}).events)

    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(ask, range(24))) == list(map(ask, range(24)))


def test_the_log_and_metrics_count_but_hold_no_text(smol):
    before = smol.metric("time_to_first_token_seconds_count")
    smol.call(TEXT + "?secret", {"prompt": "my secret", "max_tokens": 7, "ignore_eos": True})
    wait_until(
        lambda: re.search(r"POST /v1/completions 200 \d+ ms model=\S+ prompt=2 cached=0 new=7", smol.log.read_text())
    )
    assert smol.metric("time_to_first_token_seconds_count") == before + 1
    smol.call(TEXT, {"prompt": "a", "grammar": "secret ::="})
    smol.call(TEXT, {"prompt": "a", "model": "secret"})
    wait_until(
        lambda: re.search(r"400 \d+ ms field=grammar\n.* field=model code=model_not_found", smol.log.read_text())
    )
    assert "secret" not in smol.log.read_text() + smol.call("/metrics").text


def test_requests_that_outlast_the_drain_are_told_so():
    with serve(smollm2(), "--drain-seconds", "1") as server:
        whole, streamed = (server.send(TEXT, ENDLESS | {"stream": stream}) for stream in (False, True))
        wait_until(lambda: server.metric("running") == 2)
        server.process.terminate()
        assert whole.getresponse().status == 503
        assert b"shutting down" in streamed.getresponse().read().splitlines()[-2]
        assert server.process.wait(60) == 0


def test_a_full_queue_is_a_429_and_sigterm_drains(coder_folder):
    with serve(coder_folder, "--max-queue", "9") as server:
        assert server.call(TEXT, {"prompt": "a", "n": 10}).status == 400
        waiting = server.send(TEXT, b"{", {"Content-Length": "99"})  # holds a place, as its body never ends
        wait_until(lambda: server.metric("queue_places") == 1)
        full = server.call(TEXT, {"prompt": "a", "n": 9})
        assert (full.status, full.headers["Retry-After"]) == (429, "1")
        waiting.close()
        wait_until(lambda: server.metric("queue_places") == 0)

        response = server.send(TEXT, ENDLESS | {"max_tokens": 2000, "stream": True}).getresponse()
        server.process.terminate()
        assert response.read().endswith(b'"finish_reason":"length"}]}\n\ndata: [DONE]\n\n')
        assert server.process.wait(60) == 0
