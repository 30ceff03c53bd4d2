"""A route and a body, sent to the server's application with no socket between."""

import asyncio
import json
import shutil
from functools import cache

import pronk
from fuzz.common.models import model_folder, new_folder
from fuzz.common.mutate import mutate_json
from pronk.server.app import create_app

_SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"], "additionalProperties": False}
_FUNCTION, _TEXT = {"name": "f", "description": "d", "parameters": _SCHEMA}, {"type": "text", "text": "a"}
_CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
_SAMPLING = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "seed": 1, "stop": ["a"], "logit_bias": {"5": 1}}
BODIES = [
    ("/v1/completions", {"prompt": ["a", "b"], "max_tokens": 2, "n": 2, "echo": True, "logprobs": 2, **_SAMPLING}),
    ("/v1/completions", {"prompt": [[5, 6]], "max_tokens": 2, "grammar": {"type": "regex", "value": "a+"}}),
    ("/v1/embeddings", {"input": [[5], [6, 7]], "encoding_format": "base64"}),
    (
        "/v1/chat/completions",
        {
            "messages": [
                {"role": "user", "content": [_TEXT]},
                {"role": "assistant", "content": None, "reasoning_content": "r", "tool_calls": [_CALL]},
                {"role": "tool", "tool_call_id": "c", "name": "f", "content": "a"},
            ],
            **{"tools": [{"function": _FUNCTION}], "tool_choice": {"function": {"name": "f"}}, "max_tokens": 30},
            **{"logprobs": True, "top_logprobs": 1, "chat_template_kwargs": {"enable_thinking": False}},
        },
    ),
    (
        "/v1/responses",
        {
            "input": [
                {"role": "user", "content": "a"},
                {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c", "output": "a"},
            ],
            **{"tools": [{"type": "function", "strict": True, **_FUNCTION}], "max_output_tokens": 2},
            **{"instructions": "a", "text": {"format": {"type": "json_schema", "schema": _SCHEMA}}},
        },
    ),
]
_OTHERS = [
    (
        "/v1/messages",
        {
            "messages": [
                {"role": "user", "content": "a"},
                {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [_TEXT]}]},
                {"role": "assistant", "content": [_TEXT]},
            ],
            **{"system": "a", "tools": [{"name": "f", "input_schema": _SCHEMA}], "max_tokens": 2},
        },
    ),
    ("/completion", {"prompt": "a", "n_predict": 2, "n_indent": 1, "json_schema": _SCHEMA, "response_fields": ["a/b"]}),
    ("/tokenize", {"content": "a", "add_special": True}),
    ("/detokenize", {"tokens": [5, 6]}),
]
WORDS = [
    *("model", "adapter", "suffix", "n", "echo", "stream", "ignore_eos", "stop_token_ids", "min_p", "samplers", "$ref"),
    *("continue_final_message", "add_generation_prompt", "parallel_tool_calls", "required", "system", "<|im_end|>"),
]


@cache
def tiny_model():
    folder = shutil.copytree(model_folder("llama"), new_folder() / "llama")
    settings = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 1024}  # for the tools
    (folder / "config.json").write_text(json.dumps(settings))
    return pronk.load(folder, threads=1, speculate=False)


@cache
def _app():
    return create_app([tiny_model()])


def mutate(data, random):
    path, _, body = data.partition(b" ")
    return path + b" " + mutate_json(body, random, WORDS)


def seeds():
    streamed = [(path, body | {"stream": True}) for path, body in BODIES + _OTHERS if "embed" not in path]
    cases = [*BODIES, *_OTHERS, *(case for case in streamed if "tokenize" not in case[0])]
    return [f"{path} {json.dumps(body)}".encode() for path, body in cases]


def run(data, folder):
    path, _, body = data.partition(b" ")
    scope = {"type": "http", "method": "POST", "path": path.decode(errors="replace"), "query_string": b""}
    scope["headers"], messages, sent = [(b"host", b"localhost")], asyncio.Queue(), asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": body})
    asyncio.run(_app()(scope, messages.get, sent.put))
    if problem := scope.get("problem"):
        assert problem.status < 500 or "NaN" in problem.message, problem
        raise problem
