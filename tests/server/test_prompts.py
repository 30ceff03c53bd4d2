"""What each chat-style route makes of the same conversation."""

import pronk
from tests.server.process import serve
from tests.shared import data


def test_a_template_that_writes_bos_gets_no_second_one(tmp_path):
    model, template = data("stories260K/stories260K.bin"), tmp_path / "template.jinja"
    template.write_text("{{ bos_token }}{{ messages[0].content }}")
    text, tokenizer = "Once upon a time", pronk.load(model, progress=False).tokenizer
    expected = len(tokenizer.encode(text, bos=True))
    messages = [{"role": "user", "content": text}]
    with serve(model, "--template", template) as server:
        chat = server.call("/v1/chat/completions", {"messages": messages, "max_tokens": 1}).json
        response = server.call("/v1/responses", {"input": text, "max_output_tokens": 1}).json
        message = server.call("/v1/messages", {"messages": messages, "max_tokens": 1}).json
        counted = server.call("/v1/messages/count_tokens", {"messages": messages}).json
    assert chat["usage"]["prompt_tokens"] == response["usage"]["input_tokens"] == expected
    assert message["usage"]["input_tokens"] + message["usage"]["cache_read_input_tokens"] == expected
    assert counted["input_tokens"] == expected
