"""Images keep their places however a chat is rearranged for its template."""

import asyncio
import re

import pytest
from seeing import file_of, noise
from template_models import OWN_TEMPLATES, TemplateModel

from heddle.api.inputs.images.policy import ImagePolicy
from heddle.api.inputs.images.reader import ImageReader
from heddle.api.inputs.images.spans import ImageTokens
from heddle.api.inputs.prompt_encoder import Encoding, PromptEncoder
from heddle.api.plugin import ApiError, Chat, ImagePart, Message, TextPart, Tool, ToolCall
from heddle.core.vision.families.base import Expansion, ImageLayout

MARKUP = "<|open|><|pad|><|close|>"
PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'MARKUP' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
).replace("MARKUP", MARKUP)
ALTERNATES = "{{ raise_exception('roles alternate') if m.role != loop.cycle('user', 'assistant') }}"


class RowLayout(ImageLayout, frozen=True):
    """A token for each pixel across."""

    placeholder = "<|pad|>"
    markup = MARKUP

    def expand(self, width, height):
        return Expansion(self.placeholder * width, width)


def template_of(content, messages="messages"):
    return f"{{% for m in {messages} %}}{{{{ m.role }}}}: {content}<|im_end|>{{% endfor %}}"


def shown(width):
    """The text before the image says how wide it is."""
    return [TextPart(f"width {width}:"), ImagePart(file_of(noise(width, 1)))]


def encoded(folder, template, chat):
    model = TemplateModel(folder, f"{template}{{# {MARKUP} #}}")
    reader = ImageReader()
    chat, files = asyncio.run(reader.open(chat, ImagePolicy(layout=RowLayout(), max_images=9), "", b""))
    reader.close()
    image_tokens = ImageTokens(RowLayout(), model.tokenizer.control_token("<|pad|>"), False)
    fields = dict(vocab_size=model.tokenizer.size, context=9999, template=None, request_templates=None)
    encoder = PromptEncoder(tokenizer=model.tokenizer, traits=model.traits, image_tokens=image_tokens, **fields)
    return model, encoder.encode(chat, Encoding(), files)


def prompt_of(folder, template, chat):
    """The text, and the width of each of the task's images."""
    model, prompt = encoded(folder, template, chat)
    for image in prompt.images:
        [span] = image.spans
        before = model.tokenizer.spell(prompt.tokens[: span.start])
        assert before.endswith(f"width {image.file.size[0]}:<|open|>") and span.length == image.file.size[0]
    return model.tokenizer.spell(prompt.tokens), [image.file.size[0] for image in prompt.images]


AGENTS_CHAT = Chat(
    [
        Message("system", "Be brief."),
        Message("user", shown(1)),
        Message("user", shown(2)),
        Message("assistant", "Looking.", tool_calls=[ToolCall("a", "look", "{}"), ToolCall("b", "look", "{}")]),
        Message("tool", shown(4), tool_call_id="b"),
        Message("tool", shown(3), tool_call_id="a"),
        Message("user", shown(5)),
        Message("system", "Be briefer."),
        Message("tool", [*shown(6), *shown(7)], tool_call_id="lost"),
    ],
    tools=[Tool("look", "Takes a screenshot.")],
    adapt_system=True,
)
TEMPLATES = {name: file.read_text() for name, file in OWN_TEMPLATES.items()} | {
    "parts": template_of(PARTS),
    "alternating parts": template_of(ALTERNATES + PARTS),
    "strings": template_of("{{ '' + m.content }}"),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_agents_images_follow_their_texts_in_every_template(tmp_path, name):
    text, widths = prompt_of(tmp_path, TEMPLATES[name], AGENTS_CHAT)
    assert widths == [1, 2, 3, 4, 5, 6, 7]
    assert re.findall(r"<\|open\|>((?:<\|pad\|>)+)<\|close\|>", text) == ["<|pad|>" * width for width in widths]


TWO_TURNS = Chat([Message("user", shown(1)), Message("assistant", "Yes."), Message("user", shown(2))])


@pytest.mark.parametrize("content", [PARTS, "{{ m.content }}"])
def test_images_follow_a_template_that_reorders_the_messages(tmp_path, content):
    assert prompt_of(tmp_path, template_of(content, "messages | reverse"), TWO_TURNS)[1] == [2, 1]


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ("messages[-1:]", "1 times, and the chat's images are 2"),
        ("messages + messages[-1:]", "3 times, and the chat's images are 2"),
        ("messages[-1:] * 2", "leaves out or repeats"),
    ],
)
def test_a_template_that_drops_or_repeats_an_image_is_refused(tmp_path, messages, problem):
    with pytest.raises(ApiError, match=problem) as caught:
        prompt_of(tmp_path, template_of(PARTS, messages), TWO_TURNS)
    assert caught.value.status == 400


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (
            PARTS.replace(MARKUP, f"[{MARKUP}]"),
            f"width 1:[{MARKUP}]",
        ),  # as in Gemma 4, parts are not written as text is
        ("{{ m.content | string }}", f"width 1:{MARKUP}"),  # as in Mistral 3
    ],
    ids=["parts", "only text"],
)
def test_a_tools_image_is_a_part_if_the_template_takes_that_and_a_users_is_either_way(tmp_path, result, expected):
    calls = "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    others = PARTS.replace(MARKUP, f"({MARKUP})") + calls
    template = "{{ tools | tojson if tools }}" + template_of(
        f"{{% if m.role == 'tool' %}}{result}{{% else %}}{others}{{% endif %}}"
    )
    call = Message("assistant", "", tool_calls=[ToolCall("a", "look", "{}")])
    chat = Chat([Message("user", shown(1)), call, Message("tool", shown(1), tool_call_id="a")])
    model, prompt = encoded(tmp_path, template, chat)
    text = model.tokenizer.spell(prompt.tokens)
    assert f"user: width 1:({MARKUP})<|im_end|>" in text and f"tool: {expected}<|im_end|>" in text


def test_a_clients_text_is_no_placeholder_in_a_template_that_prints_a_list_of_parts(tmp_path):
    chat = Chat([Message("user", [TextPart("<|pad|>"), *shown(2)])])
    text, widths = prompt_of(tmp_path, template_of("{{ m.content }}"), chat)
    assert (text, widths) == ("user: <|pad|>\nwidth 2:<|open|><|pad|><|pad|><|close|><|im_end|>", [2])
