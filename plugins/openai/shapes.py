"""Structured outputs: `response_format`, and the fields that vLLM, llama.cpp and SGLang have for them."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from heddle.api.plugin import ApiError, Options, Shape
from heddle.plugins.openai.unsupported import Unsupported, refuse_unsupported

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
    structural_tag: Unsupported = None
    whitespace_pattern: Unsupported = None
    disable_any_whitespace: Unsupported = None
    disable_additional_properties: Unsupported = None


# The sampling options, and every field that can constrain the answer.
class Shaped(Options, frozen=True, kw_only=True):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: Schema | None = None
    regex: str | None = None
    grammar: str | None = None
    ebnf: str | None = None

    def shape(self, within: str = "") -> Shape | None:
        """The one constraint that the request sets, if any. `within` is the path of these fields in the body."""
        outputs = self.structured_outputs or StructuredOutputs()
        refuse_unsupported(outputs, f"{within}structured_outputs.")
        return only_shape(
            self.response_format.shape(f"{within}response_format") if self.response_format else None,
            *(
                Shape(kind, value, within + field)
                for field, kind, value in self._constraints(outputs)
                if _is_set(value)
            ),
        )

    def _constraints(self, outputs: StructuredOutputs) -> Iterator[tuple[str, Any, Any]]:
        """Each field's name, kind of shape and value."""
        yield "structured_outputs.json_object", "json", ANY_OBJECT if outputs.json_object else None
        for kind in ("json", "regex", "choice", "grammar"):
            yield f"structured_outputs.{kind}", kind, getattr(outputs, kind)
            yield f"guided_{kind}", kind, getattr(self, f"guided_{kind}")
        yield "json_schema", "json", self.json_schema
        yield "regex", "regex", self.regex
        yield "grammar", "grammar", self.grammar
        yield "ebnf", "grammar", self.ebnf


def only_shape(*asked: Shape | None) -> Shape | None:
    shapes = [shape for shape in asked if shape]
    if len(shapes) > 1:
        raise ApiError(f"Set only one of {shapes[0].field} and {shapes[1].field}.", param=shapes[1].field)
    return shapes[0] if shapes else None


def _is_set(constraint: Any) -> bool:
    """An empty schema is, since it asks for any JSON."""
    return constraint not in (None, "", [])
