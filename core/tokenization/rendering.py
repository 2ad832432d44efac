"""Renders a chat template to the text that transformers' `apply_chat_template` gives, in Jinja's sandbox."""

import functools
import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from heddle.core.errors import TemplateError, one_line

# One template, or several by name, of which `tool_use` is for a chat with tools and else `default`.
ChatTemplates = str | dict[str, str]

# What a request may not set: the template's own inputs, and the options of transformers, which would have no effect.
RESERVED_VARIABLES = frozenset(
    {
        *("self", "messages", "tools", "documents", "add_generation_prompt", "continue_final_message", "chat_template"),
        *("conversation", "conversations", "kwargs", "tokenize", "tokenizer_kwargs", "sanitize_control_tokens"),
        *("padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
    }
)
_REASONING_KEYS = "reasoning_content", "thinking", "reasoning"  # in order of preference
_END_OF_CONTENT = "CONTINUE_FINAL_MESSAGE_TAG"


def choose_template(templates: ChatTemplates | None, asked: str | None, has_tools: bool) -> str:
    """`asked` is a template, or the name of one of the model's."""
    named = templates if isinstance(templates, dict) else {}
    if asked is not None:
        return named.get(asked, asked)
    if isinstance(templates, str):
        return templates
    if not named:
        raise ValueError("the model has no chat template")
    name = "tool_use" if has_tools and "tool_use" in named else "default"
    if name not in named:
        raise ValueError(f"the model has the chat templates {', '.join(sorted(named))}, and none is the default")
    return named[name]


def render_chat(
    template: str,
    messages: list[dict[str, Any]],
    variables: dict[str, Any],
    tools: list[dict[str, Any]] | None = None,
    open_reply: bool = False,
    continue_last: bool = False,
) -> str:
    """All values have to be of JSON's types. With `continue_last`, the text ends where the last content does."""
    if not messages:
        raise ValueError("the chat is empty")
    if open_reply and continue_last:
        raise ValueError("continue_final_message and add_generation_prompt rule each other out")
    messages = [_as_templates_read(message) for message in messages]

    def render(messages: list[dict[str, Any]]) -> str:
        inputs = dict(messages=messages, tools=tools, documents=None, add_generation_prompt=open_reply)
        return _compiled(template).render(variables | inputs)

    if not continue_last:
        return render(messages)
    content, tagged = _with_end_tagged(messages[-1].get("content"))
    text = render([*messages[:-1], messages[-1] | {"content": tagged}])
    before, found, after = text.rpartition(_END_OF_CONTENT)
    if not found or content.strip() not in text:
        raise ValueError("it leaves out or changes the last message, which therefore cannot be continued")
    return before if after.startswith(" ") else before.rstrip()  # a template that trims would have trimmed the content


def check_template(template: str) -> None:
    """Whether it compiles. What it makes of a chat may depend on the chat."""
    try:
        if not template.strip():
            raise ValueError("it is empty")
        _compiled(template)
    except Exception as error:
        line = f" on line {error.lineno}" if hasattr(error, "lineno") else ""
        raise TemplateError(one_line(error) + line) from None


@functools.lru_cache(32)
def literal_texts(template: str) -> str:
    """All the text and the strings that the template holds, with a null character between them."""
    tree = _environment().parse(template)
    texts = [node.data for node in tree.find_all(nodes.TemplateData)]
    strings = [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    return "\0".join(texts + strings)


def _with_end_tagged(content: Any) -> tuple[str, Any]:
    """The text at the end of a message's content, and the content with a tag after that text."""
    if isinstance(content, str):
        return content, f"{content}{_END_OF_CONTENT} "
    if not content or "text" not in content[-1]:
        raise ValueError("the last message does not end in a text that could be continued")
    text, tagged = _with_end_tagged(content[-1]["text"])
    return text, [*content[:-1], content[-1] | {"text": tagged}]


def _as_templates_read(message: dict[str, Any]) -> dict[str, Any]:
    """Templates test whether a key is there, and know the reasoning by one of two names."""
    message = {key: value for key, value in message.items() if value is not None}
    for key in _REASONING_KEYS:
        if key in message:
            return {"thinking": message[key]} | message | {"reasoning_content": message[key]}
    return message


@functools.lru_cache(32)
def _compiled(template: str) -> jinja2.Template:
    return _environment().from_string(template)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=_strftime_now, dict=_DictMaker(), namespace=_namespace
    )
    return environment


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only writes its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_write"), [], [], body, lineno=line)

    def _write(self, caller: Any) -> str:
        return caller()


class _DictMaker:
    """Stands for `dict`, whose unbound methods, such as `dict.clear`, would let a template change its inputs."""

    def __call__(self, /, *arguments: Any, **items: Any) -> dict[Any, Any]:
        return dict(*arguments, **items)

    def fromkeys(self, *arguments: Any) -> dict[Any, Any]:
        return dict.fromkeys(*arguments)


class _PublicNamespace(Namespace):
    """Python itself would call an attribute such as `__html__`, outside the sandbox."""

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(name, str) and name.startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace's names may not begin with an underscore: {name!r}")
        super().__setitem__(name, value)


def _namespace(*arguments: Any, **items: Any) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in dict(*arguments, **items).items():
        namespace[name] = value
    return namespace


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML, and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
