import pytest

from tests.server.process import KEY

CHAT, TEXT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
GOOD = {
    CHAT: {"messages": HELLO},
    TEXT: {"prompt": "a"},
    MESSAGES: {"messages": HELLO, "max_tokens": 1},
    RESPONSES: {"input": "a"},
    "/v1/embeddings": {"input": "a"},
    "/infill": {"model": "coder", "n_predict": 8},
    "/completion": {"prompt": "a"},
    "/detokenize": {},
}
UNIQUE = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "array", "uniqueItems": True}}}
MISTAKES = [
    (TEXT, {"prompt": [999999]}, "prompt"),
    (TEXT, {"prompt": [[1], [-1]]}, "prompt"),
    (TEXT, {"prompt": [0.5] * 500_000}, "prompt[0]"),
    (CHAT, {"messages": HELLO * 10_001}, "messages"),
    (TEXT, {"prompt": []}, "prompt"),
    (TEXT, {"prompt": [[]], "echo": True}, "prompt"),
    (TEXT, {"prompt": "\ud800"}, "prompt"),
    (TEXT, {"prompt": [5] * 300}, "prompt"),
    (TEXT, {"prompt": ["a"] * 65, "n": 2}, "prompt"),
    (TEXT, {"logit_bias": {"999999": 5}}, "logit_bias"),
    (TEXT, {"logit_bias": {"AI": -100}}, "logit_bias.AI"),
    (TEXT, {"stop_token_ids": [999999]}, "stop_token_ids"),
    (TEXT, {"temperature": float("nan")}, "temperature"),
    (TEXT, {"n": 129}, "n"),
    (TEXT, {"best_of": 3}, "best_of"),
    (TEXT, {"suffix": "b"}, "suffix"),
    (TEXT, {"adapter": "unknown"}, "adapter"),
    (TEXT, {"grammar": {"type": "regex", "value": "("}}, "grammar"),
    (TEXT, {"grammar": "root ::= [a]", "response_format": {"type": "json_object"}}, "grammar"),
    (RESPONSES, {"tools": [{"type": "function", "name": "f", "parameters": {"maximum": float("inf")}}]}, "tools"),
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": [{"role": "user", "content": "x " * 300}]}, "messages"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
    (CHAT, {"max_completion_tokens": -1}, "max_completion_tokens"),
    (CHAT, {"web_search_options": {}}, "web_search_options"),
    (CHAT, {"modalities": ["audio"]}, "modalities[0]"),
    (CHAT, {"response_format": UNIQUE}, "response_format"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tools": [{"function": {}}]}, "tools"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    (MESSAGES, {"max_tokens": None}, "max_tokens"),
    (MESSAGES, {"messages": [{"role": "a\nb"}]}, "messages[0]"),
    (MESSAGES, {"container": "a"}, "container"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
    (RESPONSES, {"truncation": "auto"}, "truncation"),
    ("/v1/embeddings", {"dimensions": 3}, "dimensions"),
    ("/v1/embeddings", {"input": [999999]}, "input"),
    ("/infill", {"mirostat": 2}, "mirostat"),
    ("/detokenize", {"tokens": [-1]}, "tokens"),
]


@pytest.fixture
def usual(tiny):
    """Whatever a test sends, the next request gets its usual answer."""

    def ask():
        return tiny.call(TEXT, {"prompt": "a", "seed": 1, "max_tokens": 5}).json["choices"]

    before = ask()
    yield
    assert ask() == before


@pytest.mark.parametrize(("path", "fields", "name"), MISTAKES, ids=[name for *_, name in MISTAKES])
def test_a_mistake_is_a_400_that_names_the_field(tiny, usual, path, fields, name):
    streams = {} if path in ("/v1/embeddings", "/detokenize") else {"stream": True}
    answer = tiny.call(path, GOOD[path] | fields | streams)
    error = answer.json["error"]
    assert (answer.status, error["type"]) == (400, "invalid_request_error")
    assert "\n" not in error["message"]
    assert name in error["message"] and (path == MESSAGES or error["param"] == name)


def test_zero_tokens_does_not_mean_no_limit(tiny, usual):
    answer = tiny.call(TEXT, {"prompt": [5, 6, 7], "echo": True, "logprobs": 1, "max_tokens": 0}).json
    assert answer["usage"]["completion_tokens"] == 0 and len(answer["choices"][0]["logprobs"]["token_logprobs"]) == 3


@pytest.mark.parametrize("body", ['{"prompt": "你好"}'.encode("gbk"), b"", b"[]", b"{", b"[" * 100_000], ids=len)
def test_a_body_that_is_no_json_object(tiny, usual, body):
    answer = tiny.call(TEXT, body)
    assert answer.status == 400 and "JSON" in answer.json["error"]["message"]


def test_a_byte_order_mark_nulls_whole_floats_and_harmless_fields_are_accepted(tiny):
    body = '{"prompt": "a", "max_tokens": 1.0, "user": "me", "best_of": null, "unheard_of": null}'
    assert tiny.call(TEXT, body.encode("utf-8-sig")).status == 200


def test_a_body_that_is_too_large(tiny, usual):
    assert tiny.call(TEXT, b"", {"Content-Length": str(9 << 20)}).status == 413
    connection = tiny.send(TEXT, b"", {"Transfer-Encoding": "chunked"})
    connection.send(b"800001\r\n" + b" " * 0x800001 + b"\r\n")
    assert connection.getresponse().status == 413
    connection.close()


def test_schemathesis_finds_no_server_error(tiny, usual):
    import schemathesis
    from hypothesis import HealthCheck, Phase, given, settings
    from hypothesis import strategies as st

    schema, statuses = schemathesis.openapi.from_dict(tiny.call("/openapi.json").json), []
    operations = [found.ok() for found in schema.get_all_operations()]
    assert len(operations) >= 18
    for operation in operations:

        @given(st.one_of([operation.as_strategy(mode) for mode in schemathesis.GenerationMode]))
        @settings(
            max_examples=25,
            derandomize=True,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        def check(case):
            answers = [(case.call(base_url=tiny.url, headers={"X-Api-Key": KEY}).status_code, case.body)]
            if isinstance(case.body, dict) and case.path in GOOD:  # alone, a field gets past the others' faults
                bodies = [GOOD[case.path] | {name: value} for name, value in case.body.items()]
                answers += [(tiny.call(case.path, body).status, body) for body in bodies]
            statuses.extend(status for status, _ in answers)
            assert [body for status, body in answers if status >= 500] == []

        if operation.body or "{" in operation.path:
            check()
    assert min(statuses.count(200), statuses.count(400)) > 100
