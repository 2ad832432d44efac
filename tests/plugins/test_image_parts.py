"""Each dialect hands its images to the engine in the client's order, with their places. No server is needed."""

import msgspec
import ollama
import pytest
from anthropic.types import ImageBlockParam
from openai.types.chat import ChatCompletionContentPartImageParam
from openai.types.responses import ResponseInputImageParam
from pydantic import TypeAdapter

from heddle.api.plugin import ApiError, ImagePart, TextPart, unseen
from heddle.plugins.anthropic.request import MessagesRequest
from heddle.plugins.ollama.request import OllamaChat, OllamaGenerate
from heddle.plugins.openai.chat import ChatRequest, chat_of
from heddle.plugins.responses.request import ResponsesRequest

DATA = "data:image/png;base64,AAAA"
URL = "https://images.invalid/a.png"
RESULT = {"role": "tool", "content": "Done."}


def in_chat(source):
    part = {"type": "image_url", "image_url": {"url": source, "detail": "low"}}
    return TypeAdapter(ChatCompletionContentPartImageParam).validate_python(part)


def in_responses(source):
    part = {"type": "input_image", "image_url": source, "detail": "auto"}
    return TypeAdapter(ResponseInputImageParam).validate_python(part)


def in_anthropic(source):
    fields = {"type": "url", "url": URL} if source == URL else dict(type="base64", media_type="image/png", data=source)
    return TypeAdapter(ImageBlockParam).validate_python({"type": "image", "source": fields})


def text(value):
    return {"type": "text", "text": value}


def turn(role, *parts):
    return {"role": role, "content": parts}


def from_chat(*messages):
    return contents(chat_of(msgspec.convert({"messages": messages}, ChatRequest)))


def from_responses(*items):
    return contents(msgspec.json.decode(msgspec.json.encode({"input": items}), type=ResponsesRequest).job().prompts[0])


def from_anthropic(*messages):
    return contents(msgspec.json.decode(msgspec.json.encode({"messages": messages}), type=MessagesRequest).chat())


def from_ollama(*messages):
    return contents(msgspec.convert({"messages": messages}, OllamaChat).prompt_or_none())


def contents(chat):
    return [message.content for message in chat.messages]


each_dialect = pytest.mark.parametrize(
    ("translate", "image", "field"),
    [
        (from_chat, in_chat, "messages"),
        (from_responses, in_responses, "input"),
        (from_anthropic, in_anthropic, "messages"),
    ],
)


@each_dialect
def test_images_keep_their_order_and_their_places_in_every_turn(translate, image, field):
    first, answer, last = translate(
        turn("user", image(DATA), text("or"), image(URL)), turn("assistant", image(DATA)), turn("user", image(URL))
    )
    assert first == [
        ImagePart(DATA, f"{field}[0].content[0]"),
        TextPart("or"),
        ImagePart(URL, f"{field}[0].content[2]"),
    ]
    assert answer == [ImagePart(DATA, f"{field}[1].content[0]", is_result=True)]
    assert last == [ImagePart(URL, f"{field}[2].content[0]")]


@each_dialect
def test_a_last_answer_that_is_only_an_image_is_kept(translate, image, field):
    *_, last = translate(turn("user", text("Draw.")), turn("assistant", image(DATA)))
    assert last == [ImagePart(DATA, f"{field}[1].content[0]", is_result=True)]


@pytest.mark.parametrize(("translate", "field"), [(from_chat, "messages"), (from_responses, "input")])
@pytest.mark.parametrize("kind", ["image_url", "input_image"])
@pytest.mark.parametrize("value", [DATA, {"url": DATA}])
def test_an_image_url_is_an_object_or_a_string(translate, field, kind, value):
    assert translate(turn("user", {"type": kind, "image_url": value})) == [[ImagePart(DATA, f"{field}[0].content[0]")]]


@pytest.mark.parametrize(
    ("translate", "part"),
    [
        (from_chat, {"type": "image_url", "image_url": {}}),
        (from_responses, {"type": "input_image", "file_id": "file-1"}),
        (from_anthropic, {"type": "image", "source": {"type": "file", "file_id": "file-1"}}),
    ],
)
def test_a_persons_image_without_data_or_a_url_is_refused(translate, part):
    with pytest.raises(ApiError, match=rf"\[0\]\.content.*'{part['type']}'"):
        translate(turn("user", part))


def test_a_chats_images_are_a_tools_in_its_result_and_in_the_message_right_after_it():
    found = from_chat(*(turn(role, in_chat(DATA)) for role in ("tool", "user", "user")))
    assert [part.is_result for [part] in found] == [True, True, False]


def test_anthropics_images_keep_their_places_when_results_go_first_and_turns_merge():
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("Read."), in_anthropic(DATA)]}
    assert from_anthropic(turn("user", in_anthropic(URL), result), turn("user", in_anthropic(DATA))) == [
        [TextPart("Read."), ImagePart(DATA, "messages[0].content[1].content[1]", is_result=True)],
        [ImagePart(URL, "messages[0].content[0]", is_result=True), ImagePart(DATA, "messages[1].content[0]")],
    ]


def test_anthropics_failed_result_may_start_with_an_image():
    result = {"type": "tool_result", "content": [in_anthropic(DATA)], "is_error": True}
    assert from_anthropic(turn("user", result)) == [
        [TextPart("Error:"), ImagePart(DATA, "messages[0].content[0].content[0]", is_result=True)]
    ]


def test_an_image_in_a_persons_document_is_that_persons():
    document = {"type": "document", "source": {"type": "content", "content": [in_anthropic(DATA)]}}
    assert from_anthropic(turn("user", document)) == [[ImagePart(DATA, "messages[0].content[0].source.content[0]")]]


@pytest.mark.parametrize(
    ("item", "place"),
    [
        ({"type": "function_call_output", "output": [text("Read."), in_responses(DATA)]}, "output[1]"),
        ({"type": "function_call_output", "output": {"price": 9, "image_url": DATA}}, "output.image_url"),
        ({"type": "function_call_output", "output": {"shots": [{"type": "image", "data": DATA}]}}, "output.shots[0]"),
        ({"type": "computer_call_output", "output": {"type": "computer_screenshot", "image_url": DATA}}, "output"),
        ({"type": "code_interpreter_call", "outputs": [{"type": "image", "url": DATA}]}, "outputs[0]"),
        ({"type": "image_generation_call", "result": DATA}, "result"),
    ],
)
def test_responses_finds_the_image_in_any_tools_result(item, place):
    assert from_responses(item)[-1][-1] == ImagePart(DATA, f"input[0].{place}", is_result=True)


def test_responses_takes_the_message_right_after_a_result_as_the_tools():
    _, *found = from_responses({"type": "function_call_output"}, *[turn("user", in_responses(DATA))] * 2)
    assert [part.is_result for [part] in found] == [True, False]


def test_a_generated_drawing_without_pixels_is_a_note():
    item = {"type": "image_generation_call", "result": "AAAA", "output_format": "svg"}
    assert from_responses(item)[-1] == [unseen("An image")]


def test_a_place_stays_short_under_long_keys():
    *_, [*_, image] = from_responses({"type": "function_call_output", "output": {"k" * 10_000: [in_responses(DATA)]}})
    assert image.place.startswith("input[0].output.kkk") and len(image.place) <= 200


def test_ollamas_images_go_before_the_text():
    sent = ollama.Message(role="user", content="Which?", images=[ollama.Image(value=each) for each in (b"a", b"b")])
    assert from_ollama(sent.model_dump(), {"role": "tool", "images": ["AAAA"]}) == [
        [ImagePart("YQ==", "messages[0].images[0]"), ImagePart("Yg==", "messages[0].images[1]"), TextPart("Which?")],
        [ImagePart("AAAA", "messages[1].images[0]", is_result=True)],
    ]
    _, *found = from_ollama(RESULT, *[{"role": "user", "images": ["AAAA"]}] * 2)
    assert [part.is_result for [part] in found] == [True, False]


def test_ollama_generates_from_images_unless_the_prompt_is_raw():
    image = ImagePart("AAAA", "images[0]")
    assert contents(OllamaGenerate(prompt="What?", images=["AAAA"]).prompt_or_none()) == [[image, TextPart("What?")]]
    assert contents(OllamaGenerate(images=["AAAA"]).prompt_or_none()) == [[image]]
    with pytest.raises(ApiError, match="Invalid images: a raw prompt"):
        OllamaGenerate(prompt="What?", images=["AAAA"], raw=True).prompt_or_none()
