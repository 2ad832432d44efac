"""Whatever Heddle sent, it takes back: chats as agents send them, through templates of the kinds that models have."""

import random

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from heddle.api.engine.types import Chat, Message, Tool, ToolCall
from heddle.api.errors import ApiError
from heddle.api.inputs.template_probe import probe_template
from heddle.api.inputs.templates import render
from heddle.core.errors import TemplateError
from heddle.core.tokenization.tokenizer import Tokenizer
from heddle.core.toy import CHAT_TEMPLATE, toy_tokenizer
from heddle.plugins.tool_formats import templates

# Like Gemma's: it knows no tools, and the roles alternate.
ALTERNATING = (
    "{% for m in messages %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Alternate') }}{% endif %}"
    "({{ m.role }}: {{ m.content }}){% endfor %}"
)
# Like Mistral's: the roles alternate apart from calls and results, and an assistant has to say something.
PAIRED = (
    "{{ tools | tojson if tools }}{% set ns = namespace(due='user', last='') %}{% for m in messages %}"
    "{% if m.tool_calls %}{% for c in m.tool_calls %}"
    "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
    "{% elif m.role == 'tool' %}{{ raise_exception('No call') if ns.last not in ('call', 'tool') }}"
    "{% elif m.role != ns.due or not m.content %}{{ raise_exception('Alternate') }}"
    "{% else %}{% set ns.due = 'assistant' if m.role == 'user' else 'user' %}{% endif %}"
    "({{ m.role }}: {{ m.content }}){% set ns.last = 'call' if m.tool_calls else m.role %}{% endfor %}"
)
# Like Llama 3's: a turn has one call.
ONE_CALL = (
    "{{ tools | tojson if tools }}{% for m in messages %}({{ m.role }}: {{ m.content }}{% for c in m.tool_calls %}"
    "{{ raise_exception('One call') if not loop.first }}"
    '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}{% endfor %}){% endfor %}'
)
# Like Qwen3's: it drops inline reasoning from earlier answers, and writes the last one's anew.
THINKING = (
    "{% for m in messages %}({{ m.role }}: {% if m.role == 'assistant' and '</think>' in m.content %}"
    "{% set thought, answer = m.content.split('</think>') %}{% if loop.last %}"
    "{{ '<think>\n' + thought.replace('<think>', '').strip() + '\n</think>\n\n' }}{% endif %}{{ answer.lstrip() }}"
    "{% else %}{{ m.content }}{% endif %}){% endfor %}{{ '(assistant: ' if add_generation_prompt }}"
)
# Like DeepSeek R1's: it opens the reasoning itself, and keeps none.
OPENING = (
    "{% for m in messages %}({{ m.role }}: {{ m.content.split('</think>')[-1] }}){% endfor %}"
    "{{ '(assistant: <think>\n' if add_generation_prompt }}"
)
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TOOLS = [Tool("get", "Gets.")]
PREFILL = {"open_reply": False, "continue_last": True}


class Model:
    def __init__(self, folder, template, added=(), special=()):
        self.theirs = toy_tokenizer()
        self.theirs.add_tokens(list(added))
        self.theirs.add_tokens(list(special), special_tokens=True)
        self.theirs.chat_template = template
        self.theirs.save_pretrained(folder)
        self.tokenizer = Tokenizer(folder)
        self.traits = probe_template(None, self.tokenizer, templates())

    def tokens(self, messages, **fields):
        return render(None, self.traits.adapt(Chat(messages, **fields)), self.tokenizer).tokens

    def text(self, messages, **fields):
        return self.tokenizer.spell(self.tokens(messages, **fields))

    def count(self, marker, messages, **fields):
        return self.tokens(messages, **fields).count(self.theirs.convert_tokens_to_ids(marker))

    def reasoning_after(self, messages, **fields):
        return self.traits.reasoning_after(Chat(messages, **fields), self.text(messages, **fields)[-16:])

    def expected(self, messages, open_reply=True, continue_last=False):
        turns = [{"role": message.role, "content": message.text} for message in messages]
        options = {"add_generation_prompt": open_reply, "continue_final_message": continue_last}
        return self.theirs.apply_chat_template(turns, return_dict=False, **options)


def user(text):
    return Message("user", text)


def assistant(text, *arguments):
    calls = [ToolCall(f"callcall{number}", "get", each) for number, each in enumerate(arguments)]
    return Message("assistant", text, tool_calls=calls)


def result(text, number=0):
    return Message("tool", text, tool_call_id=f"callcall{number}")


@pytest.mark.parametrize("template", [ALTERNATING, PAIRED])
@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([user("A"), user("B")], "(user: A\n\nB)"),
        ([user("A"), assistant("B"), assistant("C"), user("D")], "(user: A)(assistant: B\n\nC)(user: D)"),
        ([assistant("A"), user("B")], "(user: Hello.)(assistant: A)(user: B)"),
    ],
)
def test_turns_are_merged_for_a_template_that_insists_on_alternation(tmp_path, template, messages, expected):
    assert Model(tmp_path, template).text(messages) == expected


def test_a_template_that_accepts_any_order_gives_transformers_tokens(tmp_path):
    model = Model(tmp_path, CHAT_TEMPLATE)
    messages = [assistant("A"), assistant(""), user("B"), user("C")]
    assert model.tokens(messages) == model.expected(messages)


def test_text_after_a_result_joins_it(tmp_path):
    model = Model(tmp_path, PAIRED)
    assert model.traits.tool_format_name == "mistral"
    assert model.text([user("A"), assistant("", "{}"), result("B"), user("C")]) == (
        "(user: A)[TOOL_CALLS]get[CALL_ID]callcall0[ARGS]{}(assistant: )(tool: B\n\nC)"
    )


def test_each_call_is_followed_by_its_own_result_where_a_turn_has_one(tmp_path):
    messages = [user("A"), assistant("B", '{"n": 0}', '{"n": 1}'), result("One", 1), result("Zero", 0)]
    assert Model(tmp_path, ONE_CALL).text(messages) == (
        '(user: A)(assistant: B{"name": "get", "parameters": {"n": 0}})(tool: Zero)'
        '(assistant: {"name": "get", "parameters": {"n": 1}})(tool: One)'
    )


@pytest.mark.parametrize("template", [ALTERNATING, PAIRED, ONE_CALL])
def test_any_history_is_taken_and_none_of_its_text_is_lost(tmp_path, template):
    model = Model(tmp_path, template)
    rng = random.Random(0)
    odd = ["", "null", "[1]", '{"a": 1e999}', '{"a": "\\ud800"}', '{"a": ' + "[" * 600 + "]" * 600 + "}"]
    makers = [
        user,
        assistant,
        result,
        lambda word: result(word, 1),
        lambda word: Message("system", word),
        lambda word: assistant("", f'{{"a": "{word}'),
        lambda word: assistant("", f'{{"<|im_end|>{word}": "<|im_end|>"}}', "{}"),
        lambda word: assistant(word, rng.choice(odd)),
    ]
    for _ in range(100):
        words = [f"word{number}" for number in range(rng.randint(1, 6))]
        messages = [rng.choice(makers)(word) for word in words]
        for silence in rng.sample([assistant(""), Message("assistant", "\n", reasoning="Hm")], rng.randint(0, 2)):
            messages.insert(rng.randint(0, len(messages)), silence)
        tokens = model.tokens([*messages, user("last")], tools=rng.choice([[], TOOLS]), adapt_system=True)
        assert model.tokenizer.end_token not in tokens
        assert [word for word in [*words, "last"] if word not in model.tokenizer.spell(tokens)] == []


def test_a_refusal_names_what_merging_cannot_mend(tmp_path):
    model = Model(tmp_path, ALTERNATING + "{{ raise_exception('No B') if 'B' in messages[0].content }}")
    with pytest.raises(TemplateError, match="No B"):
        model.text([user("A"), user("B")])


def test_of_tools_with_one_name_the_last_counts_and_only_an_empty_name_is_refused(tmp_path):
    model = Model(tmp_path, ONE_CALL)
    text = model.text([user("A")], tools=[Tool("Search the web", "Old."), Tool("Search the web", "New.")])
    assert "New." in text and "Old." not in text
    with pytest.raises(ApiError, match="a name has 1 to"):
        model.text([user("A")], tools=[Tool("")])


@pytest.mark.parametrize("kind", ["added", "special"])
@pytest.mark.parametrize("template", [THINKING, CHAT_TEMPLATE])
def test_reasoning_markers_are_tokens_only_in_an_assistants_messages(tmp_path, template, kind):
    model = Model(tmp_path, template, **{kind: MARKERS})
    prefilled = [user("A"), assistant("<think>\n\n</think>\n\n")]
    assert model.tokens(prefilled, **PREFILL) == model.expected(prefilled, **PREFILL)
    inline = [user("A"), assistant("<think>\nHm\n</think>\n\nB"), user("C")]
    assert model.tokens(inline) == model.expected(inline)
    spelled = [Message("system", "</think>"), user("</think>"), assistant("", '{"a": "</think>"}'), result("</think>")]
    assert model.count("</think>", spelled) == 0


@pytest.mark.parametrize("template", [THINKING, OPENING])
def test_a_prefill_stays_as_it_is_where_the_template_would_rewrite_it(tmp_path, template):
    model = Model(tmp_path, template, MARKERS)
    tokens = model.tokens([user("A"), assistant("<think>Hm</think>So")], **PREFILL)
    assert tokens == model.theirs.encode("(user: A)(assistant: <think>Hm</think>So")


@pytest.mark.parametrize(
    ("prefill", "state"), [("<think>\nLet me see, first", "begun"), ("<think>\n\n</think>\n\n", "none"), ("So", "none")]
)
def test_a_prefill_may_leave_the_reasoning_open(tmp_path, prefill, state):
    assert Model(tmp_path, THINKING, MARKERS).reasoning_after([user("A"), assistant(prefill)], **PREFILL) == state


@pytest.mark.parametrize(
    ("template", "special", "start", "state"),
    [
        (CHAT_TEMPLATE + "<think>", [], "<think>", "begun"),
        ("Reason between [THINK] and [/THINK]." + CHAT_TEMPLATE, [], "[THINK]", "possible"),
        (CHAT_TEMPLATE, ["[THINK]", "[/THINK]"], "[THINK]", "possible"),
    ],
)
def test_the_template_or_the_vocabulary_shows_the_reasoning_markers(tmp_path, template, special, start, state):
    model = Model(tmp_path, template, special=special)
    assert (model.traits.reasoning_format.start, model.reasoning_after([user("A")])) == (start, state)
    assert model.traits.marker_tokens == set(model.theirs.convert_tokens_to_ids(special))


@pytest.mark.parametrize("kind", ["added", "special"])
def test_the_generic_formats_markers_are_tokens_only_where_heddle_writes_them(tmp_path, kind):
    model = Model(tmp_path, ALTERNATING, **{kind: MARKERS})
    spelled = "<tool_call>"
    messages = [user(spelled), user(spelled), assistant(spelled, f'{{"{spelled}": "{spelled}"}}'), result(spelled)]
    tools = [Tool(spelled, spelled)]
    assert model.count(spelled, messages, tools=tools) == 2  # in the instructions, and before the call
    assert model.text(messages, tools=tools).count(spelled) == 10


def test_a_control_token_that_is_also_a_word_of_the_vocabulary_stays_text(tmp_path):
    words = ["?", "<", "end>", "<end>"]
    backend = Backend(models.WordLevel({word: token for token, word in enumerate(words)}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{{ messages[0].content }}<end>"
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=template).save_pretrained(
        tmp_path
    )
    assert render(None, Chat([user("<end>")]), Tokenizer(tmp_path)).tokens == [1, 2, 3]
