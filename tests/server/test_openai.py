import json
import re

import jsonschema
import numpy as np
import openai
import pydantic
import pytest

from tests.model.adapters.peft_models import lora
from tests.server.process import KEY
from tests.text.support import WEATHER
from tests.tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of its completions

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SCHEMA = WEATHER["function"]["parameters"]
FLAT_WEATHER = {"type": "function", **WEATHER["function"]}


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=12)
    is_capital: bool


def client_of(server):
    """It checks every response against the client's own types."""
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True)


def says(text):
    """Fields that make a model write just this."""
    return {"grammar": {"type": "lark", "value": f"start: {json.dumps(text)}"}}


@pytest.fixture(scope="module")
def client(smol):
    return client_of(smol)


def test_models_and_adapters_are_listed(tiny):
    client = client_of(tiny)
    assert {model.id: model.parent for model in client.models.list()} == {
        "llama": None,
        "tuned": "llama",
        "coder": None,
    }
    assert client.models.retrieve("coder").max_model_len == 4096
    assert client.completions.create(model="gpt-4o", prompt="a", max_tokens=1).model == "llama"
    with pytest.raises(openai.NotFoundError, match="tuned") as raised:
        client.completions.create(model="untuned", prompt="a")
    assert raised.value.code == "model_not_found"


def test_chat_streamed_and_whole_agree(client):
    ask = {"model": "smol", "messages": QUESTION, "seed": 3, "temperature": 0.3, "max_completion_tokens": 12, "n": 2}
    ask |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**ask)
    chunks = list(client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True}))
    assert "Paris" in whole.choices[0].message.content
    for choice in whole.choices:
        own = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        assert [part.delta.role for part in own if part.delta.role] == ["assistant"]
        assert own[-1].finish_reason == choice.finish_reason
        assert [entry for part in own if part.logprobs for entry in part.logprobs.content] == choice.logprobs.content
        assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == choice.message.content
    usage = chunks[-1].usage
    assert (chunks[-1].choices, usage.total_tokens) == ([], whole.usage.total_tokens)
    assert 0 < usage.prompt_tokens_details.cached_tokens <= usage.prompt_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_chat_tool_loop(client, stream):
    def create(**fields):
        fields |= {"model": "smol", "messages": messages, "tools": [WEATHER], "temperature": 0}
        if not stream:
            return client.chat.completions.create(**fields)
        with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as events:
            return events.get_final_completion()

    messages, n_prompt = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}], 0
    for city, choice in [("Paris", "required"), ("Rome", {"type": "function", "function": {"name": "weather"}})] * 2:
        messages.append({"role": "user", "content": f"What is the weather in {city}?"})
        answer = create(tool_choice=choice)
        (call,) = (message := answer.choices[0].message).tool_calls
        assert (answer.choices[0].finish_reason, message.content, call.function.name) == ("tool_calls", None, "weather")
        jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
        assert answer.usage.prompt_tokens_details.cached_tokens >= n_prompt - 16
        n_prompt = answer.usage.prompt_tokens
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "Snow"}]
    last = create(tool_choice="none", max_tokens=200).choices[0]
    assert last.message.content and not last.message.tool_calls


def test_reasoning_comes_apart_from_the_answer(client):
    fields = {"model": "smol", "extra_body": says("<think>Hmm.</think>\n\nParis")}
    message = client.chat.completions.create(messages=QUESTION, **fields).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hmm.", "Paris")
    with client.responses.stream(input=QUESTION, **fields) as events:
        response = events.get_final_response()
    assert (response.output[0].content[0].text, response.output_text) == ("Hmm.", "Paris")
    assert client.responses.create(input=[*QUESTION, *response.output, *QUESTION], **fields).output_text == "Paris"


def test_structured_output(client):
    chat = client.chat.completions.parse(model="smol", messages=QUESTION, response_format=Place, temperature=0)
    response = client.responses.parse(model="smol", input=QUESTION, text_format=Place, temperature=0)
    assert chat.choices[0].message.parsed == response.output_parsed
    assert response.output_parsed.city == "Paris"


@pytest.mark.parametrize(
    "grammar",
    [
        {"type": "regex", "value": "[1-9]"},
        {"type": "lark", "value": "start: /[1-9]/"},
        {"type": "yacc", "value": '%start s\n%%\ns : "/[1-9]/" ;'},
        {"type": "json_schema", "value": {"type": "integer", "minimum": 1, "maximum": 9}},
        "root ::= [1-9]",
    ],
)
def test_grammar_field(tiny, grammar):
    choice = client_of(tiny).completions.create(model="llama", prompt="a", extra_body={"grammar": grammar}).choices[0]
    assert re.fullmatch("[1-9]", choice.text) and choice.finish_reason == "stop"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("by_id", [False, True])
def test_responses_tool_loop(client, stream, by_id):
    def create(**fields):
        fields |= {"model": "smol", "instructions": "Be brief.", "tools": [FLAT_WEATHER], "temperature": 0}
        if not stream:
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as events:
            seen = list(events)
            response = events.get_final_response()
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        assert "".join(event.delta for event in seen if event.type.endswith(".delta")) == response.output[0].arguments
        return response

    items, earlier, n_prompt = [], {}, 0
    for city in ("Paris", "Rome", "Paris"):
        items.append({"role": "user", "content": [{"type": "input_text", "text": f"What is the weather in {city}?"}]})
        response = create(input=items, tool_choice={"type": "function", "name": "weather"}, **earlier)
        (call,) = response.output
        jsonschema.validate(json.loads(call.arguments), SCHEMA)
        assert response.usage.input_tokens > n_prompt + 40
        assert response.usage.input_tokens_details.cached_tokens >= n_prompt - 16
        n_prompt, result = (
            response.usage.input_tokens,
            {"type": "function_call_output", "call_id": call.call_id, "output": "Snow"},
        )
        items, earlier = ([result], {"previous_response_id": response.id}) if by_id else ([*items, call, result], {})


def test_a_response_that_is_cut_off_or_not_stored(client):
    with client.responses.stream(model="smol", input="Tell a story.", max_output_tokens=3, store=False) as events:
        response = events.get_final_response()
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.usage.output_tokens == 3
    with pytest.raises(openai.NotFoundError, match="previous_response_id"):
        client.responses.create(model="smol", input="Go on.", previous_response_id=response.id)


@pytest.mark.parametrize("model", ["llama", "tuned"])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echoed_logprobs_match_transformers(tiny, model, max_tokens):
    prompts, oracle = [list(range(40, 80)), [7, 9]], tiny_model("llama") if model == "llama" else lora("llama", 1)
    body = {"model": model, "prompt": prompts, "max_tokens": max_tokens, "logprobs": 1, "echo": True, "temperature": 0}
    for _ in ("cold", "cached"):
        answer = tiny.call("/v1/completions", body | {"logit_bias": {"2": 100}}).json  # the new token is EOS
        assert answer["usage"]["completion_tokens"] == 0
        for prompt, choice in zip(prompts, answer["choices"], strict=True):
            logits, scores = oracle.logits(prompt).astype(float), choice["logprobs"]
            expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
            following = [*prompt[1:], 2][: len(prompt) - 1 + max_tokens]
            assert {len(column) for column in scores.values()} == {len(prompt) + max_tokens}
            assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
            assert scores["token_logprobs"][1:] == pytest.approx(expected[range(len(following)), following], abs=1e-3)
            best = [max(top.values()) for top in scores["top_logprobs"][1:]]
            assert best == pytest.approx(expected.max(1)[: len(following)], abs=1e-3)


def test_completions_streamed_and_whole_agree(smol):
    body = {"prompt": ["One 🦙, two", "Once upon"], "n": 2, "max_tokens": 5, "seed": 1, "echo": True, "logprobs": 0}
    whole, events = (
        smol.call("/v1/completions", body).json,
        smol.call("/v1/completions", body | {"stream": True}).events,
    )
    assert [choice["index"] for choice in whole["choices"]] == [0, 1, 2, 3]
    for choice in whole["choices"]:
        own = [event["choices"][0] for event in events if event["choices"][0]["index"] == choice["index"]]
        text, scores = choice["text"], choice["logprobs"]
        assert "".join(part["text"] for part in own) == text and text.startswith(body["prompt"][choice["index"] // 2])
        assert {name: [value for part in own for value in part["logprobs"][name]] for name in scores} == scores
        for token, offset in zip(scores["tokens"], scores["text_offset"], strict=True):
            assert text.startswith(token, offset) or token.startswith(("bytes:", "<|"))


def test_embeddings_are_pooled_hidden_states(tiny):
    import torch

    prompts, client = [[5, 6, 7], *([token] for token in range(10, 50))], client_of(tiny)
    answer = client.embeddings.create(model="llama", input=prompts, encoding_format="float")
    with torch.no_grad():
        mean = tiny_model("llama").model.model(torch.tensor(prompts[:1])).last_hidden_state[0].mean(0)
    assert answer.data[0].embedding == pytest.approx((mean / mean.norm()).tolist(), abs=1e-4)
    assert ([item.index for item in answer.data], answer.usage.prompt_tokens) == (list(range(41)), 43)
    packed = openai.OpenAI(base_url=client.base_url, api_key=KEY).embeddings.create(model="llama", input=prompts)
    assert packed.data[40].embedding == answer.data[40].embedding
    assert client.embeddings.create(model="tuned", input=prompts[0], encoding_format="float").data[0] != answer.data[0]


def test_tokenizer_routes(smol):
    from tokenizers import Tokenizer

    from tests.shared import smollm2

    text = "<|im_start|> Hello 🦙"
    tokens = smol.call("/tokenize", {"prompt": text, "add_special_tokens": False}).json["tokens"]
    assert tokens == Tokenizer.from_file(str(smollm2() / "tokenizer.json")).encode(text).ids
    assert smol.call("/tokenize", {"content": text}).json["tokens"] == tokens
    assert smol.call("/detokenize", {"tokens": tokens}).json["prompt"] == text
    assert smol.call("/tokenizer_info").json["eos_token"] == "<|im_end|>"
