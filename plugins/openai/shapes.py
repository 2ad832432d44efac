"""Structured outputs: `response_format`, and vLLM's `structured_outputs` and `guided_*` fields."""

from typing import Any, Literal

from msgspec import Struct

from heddle.api.plugin import ApiError, Options, Shape

ANY_OBJECT = {"type": "object"}
Schema = dict[str, Any] | str


class JsonSchema(Struct, frozen=True):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema: dict[str, Any] | None = None  # the Responses API and llama.cpp put the schema here

    def shape(self, field: str) -> Shape | None:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "json_schema" and schema is None:
            raise ApiError(f"Invalid {field}: the type json_schema needs a schema.", param=field)
        if self.type == "text":
            return None
        return Shape("json", ANY_OBJECT if schema is None else schema, field)


class StructuredOutputs(Struct, frozen=True):
    json: Schema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: Any = None


# The sampling options, and every field that can constrain the answer.
class Shaped(Options, frozen=True, kw_only=True):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    def shape(self) -> Shape | None:
        """The one constraint that the request sets, if any."""
        outputs = self.structured_outputs or StructuredOutputs()
        if outputs.structural_tag:
            field = "structured_outputs.structural_tag"
            raise ApiError(f"This server does not support {field}.", param=field, code="unsupported_parameter")
        asked = [self.response_format.shape("response_format")] if self.response_format else []
        if outputs.json_object:
            asked.append(Shape("json", ANY_OBJECT, "structured_outputs.json_object"))
        for kind in ("json", "regex", "choice", "grammar"):
            asked.append(Shape(kind, getattr(outputs, kind), f"structured_outputs.{kind}"))
            asked.append(Shape(kind, getattr(self, f"guided_{kind}"), f"guided_{kind}"))
        shapes = [shape for shape in asked if shape and shape.value not in (None, "", [])]
        if len(shapes) > 1:
            raise ApiError(f"Set only one of {shapes[0].field} and {shapes[1].field}.", param=shapes[1].field)
        return shapes[0] if shapes else None
