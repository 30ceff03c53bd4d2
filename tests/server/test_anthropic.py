import json
from typing import Literal

import anthropic
import jsonschema
import pytest

from tests.server.process import KEY
from tests.server.test_openai import QUESTION, SCHEMA, Place, says

TOOL = {"name": "weather", "description": "The weather in a city", "input_schema": SCHEMA}
GREEDY = {"temperature": 0}


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def create(request, smol):
    client = anthropic.Anthropic(base_url=smol.url, api_key=KEY, max_retries=0, _strict_response_validation=True)

    def create(extra_body=GREEDY, **fields):
        fields = {"model": "smol", "max_tokens": 60, "extra_body": extra_body, **fields}
        if not request.param:
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as events:
            return events.get_final_message()

    create.client = client
    return create


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_tool_loop(create):
    system, messages, n_prompt = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}], [], 0
    results = []
    for city, choice in [("Paris", {"type": "any"}), ("Rome", {"type": "tool", "name": "weather"})] * 2:
        question = {"type": "text", "text": f"What is the weather in {city}?"}
        messages.append({"role": "user", "content": [*results, question]})
        fields = {"system": system, "messages": messages, "tools": [TOOL], "tool_choice": choice}
        message = create(**fields)
        (call,) = message.content
        assert (message.stop_reason, call.name) == ("tool_use", "weather")
        jsonschema.validate(call.input, SCHEMA)
        assert message.usage.cache_read_input_tokens >= n_prompt - 16
        n_prompt = prompt_tokens(message)
        assert create.client.messages.count_tokens(model="smol", **fields).input_tokens == n_prompt
        messages.append({"role": "assistant", "content": message.content})
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Snow"}]}]


def test_stop_reasons(create):
    whole = create(messages=QUESTION)
    assert whole.stop_reason == "end_turn" and "Paris" in whole.content[0].text
    stopped = create(messages=QUESTION, stop_sequences=["Paris"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Paris")
    assert stopped.content[0].text == whole.content[0].text.partition("Paris")[0]
    cut = create(messages=QUESTION, max_tokens=2)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 2)


def test_a_final_assistant_message_is_continued(create):
    message = create(messages=[*QUESTION, {"role": "assistant", "content": "The capital of France is"}], max_tokens=1)
    assert message.content[0].text == " Paris"


def test_thinking_is_a_block_of_its_own(create):
    fields = {"extra_body": says("<think>Hmm.</think>Paris"), "thinking": {"type": "enabled", "budget_tokens": 1024}}
    thinking, text = create(messages=QUESTION, **fields).content
    assert (thinking.thinking, text.text) == ("Hmm.", "Paris")
    later = [*QUESTION, {"role": "assistant", "content": [thinking, text]}, *QUESTION]
    assert create(messages=later, **fields).stop_reason == "end_turn"


def test_output_format(create):
    shape = {"type": "json_schema", "schema": Place.model_json_schema() | {"additionalProperties": False}}
    assert (
        Place(**json.loads(create(messages=QUESTION, output_config={"format": shape}).content[0].text)).city == "Paris"
    )


def test_errors_have_the_dialects_shape(create):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\]\.content\[0\].*image") as raised:
        create(messages=[{"role": "user", "content": [image]}])
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_the_clients_own_tool_runner_and_list_of_models(smol):
    client, asked = anthropic.Anthropic(base_url=smol.url, api_key=KEY, _strict_response_validation=True), []

    @anthropic.beta_tool
    def weather(city: Literal["Rome"]) -> str:
        """The weather in a city."""
        asked.append(city)
        return "Snow"

    fields = {"model": "smol", "max_tokens": 60, "messages": QUESTION, "tool_choice": {"type": "any"}}
    replies = list(client.beta.messages.tool_runner(**fields, tools=[weather], max_iterations=2, extra_body=GREEDY))
    assert [reply.stop_reason for reply in replies] == ["tool_use"] * 2 and asked[0] == "Rome"
    assert [card.max_input_tokens for card in client.models.list()] == [8192]
