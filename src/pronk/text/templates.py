"""Built-in chat templates, for models that bring none."""

from typing import NamedTuple


class BuiltIn(NamedTuple):
    source: str
    stops: tuple[str, ...] = ()  # text that ends a reply, since these models may have no token for that


_SYSTEM = """\
{% set system = messages[0].content if messages[0].role == "system" else "" %}
{% set turns = messages[1:] if messages[0].role == "system" else messages %}
"""

_LLAMA2 = r"""{% for turn in turns %}
  {% if turn.role == "assistant" %}
    {{- " " + turn.content.strip() + " " + eos_token -}}
  {% else %}
    {% set preamble = "<<SYS>>\n" + system + "\n<</SYS>>\n\n" if system and loop.first else "" %}
    {{- bos_token + "[INST] " + (preamble + turn.content).strip() + " [/INST]" -}}
  {% endif %}
{% endfor %}"""

_CHATML = r"""{% for turn in messages %}
  {{- "<|im_start|>" + turn.role + "\n" + turn.content + "<|im_end|>\n" -}}
{% endfor %}
{{- "<|im_start|>assistant\n" if add_generation_prompt else "" }}"""

_GEMMA = r"""{{- bos_token -}}
{% for turn in messages %}
  {{- raise_exception("Gemma has no system role") if turn.role == "system" -}}
  {{- "<start_of_turn>" + ("model" if turn.role == "assistant" else turn.role) + "\n" -}}
  {{- turn.content.strip() + "<end_of_turn>\n" -}}
{% endfor %}
{{- "<start_of_turn>model\n" if add_generation_prompt }}"""

_ALPACA = r"""{% if system and not instruction %}
  {{- system -}}
{% else %}
  {{- "Below is an instruction that describes a task" -}}
  {{- ", paired with an input that provides further context" if instruction or turns | selectattr("input") | list -}}
  {{- ". Write a response that appropriately completes the request." -}}
{% endif %}
{% for turn in turns %}
  {% if turn.role == "assistant" %}
    {{- "\n\n### Response:" + turn.content + eos_token -}}
  {% else %}
    {% set input = turn.content if instruction else turn.input %}
    {{- "\n\n### Instruction:\n" + (instruction or turn.content).strip() -}}
    {{- "\n\n### Input:\n" + input.strip() if input -}}
  {% endif %}
{% endfor %}
{{- "\n\n### Response:" if add_generation_prompt }}"""

BUILT_IN = {
    "llama2": BuiltIn(_SYSTEM + _LLAMA2),
    "chatml": BuiltIn(_CHATML, ("<|im_end|>",)),
    "gemma": BuiltIn(_GEMMA, ("<end_of_turn>",)),
    "alpaca": BuiltIn(_SYSTEM + _ALPACA, ("### Instruction:",)),
    "alpaca-input": BuiltIn(_SYSTEM + "{% set instruction = system %}\n" + _ALPACA, ("### Instruction:",)),
}
