"""A template: --chat-template alpaca."""

from heddle.api.plugin import Template, hookimpl

ALPACA = (
    "{% for message in messages %}"
    "{{ {'system': '', 'user': '### Instruction:\n', 'assistant': '### Response:\n'}[message.role] }}"
    "{{ message.content + '\n\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '### Response:\n' }}{% endif %}"
)


@hookimpl
def templates() -> dict[str, Template]:
    return {"alpaca": Template(ALPACA, end_of_turn="### Instruction:", add_bos=True)}
