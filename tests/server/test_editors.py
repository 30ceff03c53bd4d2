import pytest

import pronk
from tests.server.test_openai import says

TIMINGS = [f"timings/{part}_{unit}" for part in ("prompt", "predicted") for unit in ("n", "ms", "per_second")]
LLAMA_VIM = {
    **{"model": "coder", "input_prefix": "def add(a, b):\n", "prompt": "    ret", "input_suffix": "\n\nadd(1, 2)\n"},
    "input_extra": [{"filename": "maths.py", "text": "import math\n" * 8, "time": [1, 2]}],
    **{"n_predict": 8, "stop": [], "n_indent": 4, "top_k": 40, "top_p": 0.9, "stream": False, "id_slot": 0},
    **{"samplers": ["top_k", "top_p", "infill"], "cache_prompt": True, "t_max_prompt_ms": 500},
    **{"t_max_predict_ms": 250_000, "response_fields": ["content", "tokens_cached", "truncated", *TIMINGS]},
}
LAYOUT = "<fim_prefix>{}<fim_suffix>{}<fim_middle>"


def continuation(server, prompt, **fields):
    body = {"model": "coder", "prompt": prompt, "max_tokens": 8, "temperature": 0, **fields}
    return server.call("/v1/completions", body).json["choices"][0]["text"]


def test_llama_vim(tiny):
    warm_up = {
        "input_prefix": "",
        "input_suffix": "",
        "prompt": "",
        "n_predict": 0,
        "samplers": [],
        "response_fields": [""],
    }
    assert tiny.call("/infill", LLAMA_VIM | warm_up).json == {}
    answer = tiny.call("/infill", LLAMA_VIM)
    assert '"content":"' in answer.text and list(answer.json) == LLAMA_VIM["response_fields"]
    assert answer.json["tokens_cached"] >= 64 and not answer.json["truncated"]
    context = "<file_sep>maths.py\n" + "import math\n" * 8 + "<file_sep>"
    prompt = context + LAYOUT.format(LLAMA_VIM["input_prefix"], LLAMA_VIM["input_suffix"]) + LLAMA_VIM["prompt"]
    assert answer.json["content"] == continuation(tiny, prompt) != ""


def test_infill_ends_at_a_file_separator(tiny):
    answer = tiny.call("/infill", LLAMA_VIM | {"logit_bias": {"323": 100}, "response_fields": None}).json
    assert (answer["content"], answer["stop_type"]) == ("", "eos")


@pytest.mark.parametrize("stream", [False, True])
def test_infill_ends_before_a_line_that_is_indented_less(tiny, stream):
    body = LLAMA_VIM | says("urn 1\n\n    pass\n  x = 2\n") | {"n_predict": 99, "stream": stream}
    answer = tiny.call("/infill", body)
    assert "".join(part["content"] for part in (answer.events or [answer.json])) == "urn 1\n\n    pass\n  "


def test_infill_that_is_out_of_time_ends_at_a_newline(tiny):
    body = LLAMA_VIM | {"grammar": {"type": "regex", "value": "([a-z]{9}\n){300}"}, "n_predict": 2000, "n_indent": 0}
    content = tiny.call("/infill", body | {"t_max_predict_ms": 1e-6}).json["content"]
    assert len(content) == 10 and content.endswith("\n")


def test_only_infill_drops_text_that_does_not_fit_and_says_so(tiny):
    assert tiny.call("/infill", LLAMA_VIM | {"input_prefix": "x\n" * 3000}).json["truncated"]
    assert tiny.call("/v1/completions", {"model": "coder", "prompt": "x\n" * 3000, "suffix": "y"}).status == 400


def test_continue_and_the_api_agree(tiny, coder_folder):
    before, after = "def add(a, b):\n", "\n"
    expected, prompt = continuation(tiny, before, suffix=after), LAYOUT.format(before, after)
    stops = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>", "<|endoftext|>", "/src/", "/src/"]
    fields = {"model": "coder", "temperature": 0, "stream": True, "stop": stops}
    native = tiny.call("/completion", {**fields, "prompt": prompt, "n_predict": 8, "mirostat": 0}).events
    fim = tiny.call("/v1/fim/completions", {**fields, "prompt": before, "suffix": after, "max_tokens": 8}).events
    assert "".join(event["content"] for event in native) == expected != ""
    assert "".join(event["choices"][0]["delta"]["content"] for event in fim) == expected
    assert continuation(tiny, prompt, stop=stops) == expected
    assert continuation(tiny, prompt, stop=stops, logit_bias={"323": 100}) == ""
    with pronk.load(coder_folder) as model:
        assert model.infill(before, after, max_tokens=8, temperature=0).text == expected


def test_llama_vim_instruct(tiny):
    common = {"model": "", "id_slot": 0, "cache_prompt": True, "messages": [{"role": "user", "content": "x = 1\n" * 9}]}
    warm_up = {"samplers": [], "n_predict": 0, "stream": False, "response_fields": [""]}
    assert tiny.call("/v1/chat/completions", common | warm_up).json["usage"]["completion_tokens"] == 0
    sampling = {"min_p": 0.1, "temperature": 0.1, "samplers": ["min_p", "temperature"], "stream": True}
    events = tiny.call("/v1/chat/completions", common | sampling | says("x = 2")).events
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in events) == "x = 2"
