"""The OpenAPI description, and a page that shows it without scripts or any outside host."""

from collections.abc import Iterable

from jinja2 import Environment
from pydantic.json_schema import models_json_schema

from pronk.server.dialects.bodies import Json, Part

_REFERENCE = "#/components/schemas/{model}"
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8"><meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">
<title>pronk API</title>
<style>{{ style }}</style>
{% macro kind(schema) -%}
  {% if "$ref" in schema %}{% set name = schema["$ref"].split("/")[-1] %}<a href="#{{ name }}">{{ name }}</a>
  {%- elif "anyOf" in schema or "oneOf" in schema %}
    {%- for each in schema.anyOf or schema.oneOf if each.type != "null" %}{{ " | " if not loop.first }}{{ kind(each) }}
    {%- endfor %}
  {%- elif "enum" in schema or "const" in schema %}{{ (schema.enum or [schema.const]) | map("tojson") | join(" | ") }}
  {%- elif schema.type == "array" %}[{{ kind(schema["items"]) }}]
  {%- else %}{{ schema.type }}{% endif %}
{%- endmacro %}
<h1>pronk API</h1>
<p>Also as <a href="openapi.json">openapi.json</a>.</p>
<table><tr><th>Route<th>Body<th>Purpose
{% for path, methods in api.paths.items() %}{% for method, route in methods.items() %}
<tr><td><code>{{ method | upper }} {{ path }}</code>
<td>{{ kind(route.requestBody.content["application/json"].schema) if route.requestBody }}<td>{{ route.summary }}
{% endfor %}{% endfor %}</table>
{% for name, schema in api.components.schemas.items() %}
<h2 id="{{ name }}">{{ name }}</h2><p>{{ schema.description }}</p>
<table><tr><th>Field<th>Type<th>Notes
{% for field, about in schema.properties.items() if about.type != "null" %}
<tr><td><code>{{ field }}</code><td>{{ kind(about) }}
<td>{{ "Required. " if field in schema.required }}{{ about.description }}
{% endfor %}</table>
{% endfor %}
</html>
"""
STYLE = (
    "body{font:16px/1.5 system-ui;max-width:60rem;margin:auto;padding:1rem}table{border-collapse:collapse;width:100%}"
    "td,th{border-top:1px solid #8885;padding:.3rem .6rem;text-align:left;vertical-align:top}"
)


def operation(body: type[Part]) -> Json:
    """What OpenAPI says of a route that takes `body`."""
    content = {"application/json": {"schema": {"$ref": _REFERENCE.format(model=body.__name__)}}}
    return {"requestBody": {"required": True, "content": content}}


def schemas(bodies: Iterable[type[Part]]) -> Json:
    found: Json = models_json_schema([(body, "validation") for body in bodies], ref_template=_REFERENCE)[1]["$defs"]
    return found


def page(api: Json) -> str:
    return Environment(autoescape=True).from_string(_PAGE).render(api=api, style=STYLE)
