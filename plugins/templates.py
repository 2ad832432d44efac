"""The built-in chat templates, which --chat-template can name."""

from heddle.api.plugin import Chat, Template, TemplateError, Vocabulary, hookimpl

CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
LLAMA_3 = (
    "<|begin_of_text|>{% for message in messages %}"
    "{{ '<|start_header_id|>' + message.role + '<|end_header_id|>\n\n' + message.content | trim + '<|eot_id|>' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"
)
VICUNA = (
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ message.content }}"
    "{% elif message.role == 'user' %}{{ 'USER: ' + message.content + ' ' }}"
    "{% else %}{{ 'ASSISTANT: ' + message.content + eos_token }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
LLAMA_2_TAGS = "[INST]", "[/INST]", "<<SYS>>", "<</SYS>>"


@hookimpl
def templates() -> dict[str, Template]:
    return {
        "chatml": Template(CHATML, end_of_turn="<|im_end|>", add_bos=True),
        "llama-2": Template(llama_2),
        "llama-3": Template(LLAMA_3, end_of_turn="<|eot_id|>"),
        "vicuna": Template(VICUNA, add_bos=True),
    }


def llama_2(chat: Chat, vocabulary: Vocabulary) -> list[int]:
    """Each exchange is encoded by itself, which gives it a leading space that no Jinja template can."""
    if vocabulary.bos is None or vocabulary.eos is None:
        raise TemplateError("llama-2 needs a tokenizer with BOS and EOS tokens")
    texts = _llama_2_turns(chat)
    tokens = []
    for first in range(0, len(texts), 2):
        question, *answer = (text.strip() for text in texts[first : first + 2])
        text = " ".join(["[INST]", question, "[/INST]", *answer])
        is_last = first + 2 >= len(texts)
        if is_last:
            tokens += [vocabulary.bos, *vocabulary.encode(text)]
        else:
            tokens += [vocabulary.bos, *vocabulary.encode(f"{text} "), vocabulary.eos]
    return tokens


def _llama_2_turns(chat: Chat) -> list[str]:
    """The user's and the assistant's texts in turn. A system message becomes the start of the first."""
    roles = [message.role for message in chat.messages]
    texts = [message.text for message in chat.messages]
    for tag in LLAMA_2_TAGS:
        if any(tag in message.text for message in chat.messages if message.role != "assistant"):
            raise TemplateError(f"a message holds {tag}, which llama-2 could not tell from its own")
    if roles[0] == "system" and len(roles) > 1:
        roles = roles[1:]
        texts = [f"<<SYS>>\n{texts[0]}\n<</SYS>>\n\n{texts[1]}", *texts[2:]]
    last = "assistant" if chat.continue_last else "user"
    alternates = all(role == ("assistant" if index % 2 else "user") for index, role in enumerate(roles))
    if not alternates or roles[-1] != last:
        raise TemplateError(f"in llama-2, user and assistant take turns after any system message, ending with {last}")
    return texts
