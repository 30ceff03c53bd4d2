"""The OpenAPI description, and a page that shows it without scripts or any outside host."""

from collections.abc import Callable, Sequence

from jinja2 import Environment
from pydantic.json_schema import JsonSchemaMode, models_json_schema
from starlette.routing import Route

from pronk.server.dialects.bodies import Json, Part

_REFERENCE = "#/components/schemas/{model}"
_RESPONSES = {
    "200": {"description": "The answer"},
    "4XX": {"description": "A mistake, in the dialect's own error shape"},
}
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


class Operation(Route):
    """A route that describes itself. It is a POST if it takes a `body`. `query` names its optional parameters."""

    def __init__(
        self,
        path: str,
        summary: str,
        answer: Callable[..., object],
        body: type[Part] | None = None,
        query: Sequence[str] = (),
    ) -> None:
        super().__init__(path, answer, methods=["POST" if body else "GET"])
        self.summary, self.body, self.query = summary, body, query

    def description(self) -> Json:
        places = dict.fromkeys(self.param_convertors, "path") | dict.fromkeys(self.query, "query")
        parameters = [
            {"name": name, "in": place, "required": place == "path", "schema": {"type": "string"}}
            for name, place in places.items()
        ]
        about = {"summary": self.summary, "parameters": parameters, "responses": _RESPONSES}
        if not self.body:
            return {"get": about}
        content = {"application/json": {"schema": {"$ref": _REFERENCE.format(model=self.body.__name__)}}}
        return {"post": about | {"requestBody": {"required": True, "content": content}}}


def openapi(operations: Sequence[Operation]) -> Json:
    bodies: list[tuple[type[Part], JsonSchemaMode]] = [(each.body, "validation") for each in operations if each.body]
    return {
        "openapi": "3.1.0",
        "info": {"title": "pronk", "version": "1"},
        "paths": {each.path_format: each.description() for each in operations},
        "components": {"schemas": models_json_schema(bodies, ref_template=_REFERENCE)[1]["$defs"]},
    }


def page(api: Json) -> str:
    return Environment(autoescape=True).from_string(_PAGE).render(api=api, style=STYLE)
