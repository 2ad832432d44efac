"""The built-in tool-call formats. A model gets the first one that its chat template is seen to write."""

from msgspec.structs import replace

from heddle.api.plugin import ToolFormat, hookimpl

HEAD = '{"name": "NAME", "arguments": '
LLAMA_HEAD = '{"name": "NAME", "parameters": '
# Models also write a call in the way that the prompt lists the tool.
JSON_HEADS = (
    HEAD,
    LLAMA_HEAD,
    '{"type": "function", "name": "NAME", "parameters": ',
    '{"type": "function", "function": "NAME", "parameters": ',
    '{"type": "function", "function": {"name": "NAME", "parameters": ',
)
HERMES = ToolFormat(
    start="<tool_call>",
    opening="\n",
    head=HEAD,
    other_heads=JSON_HEADS,
    tail="}\n</tool_call>",
    other_tails=("}}\n</tool_call>",),
    between="\n<tool_call>\n",
)
LLAMA_3 = ToolFormat(
    start="<|python_tag|>", start_optional=True, head=LLAMA_HEAD, other_heads=JSON_HEADS, tail="}", other_tails=("}}",)
)
MISTRAL_NEMO = ToolFormat(
    start="[TOOL_CALLS]",
    opening="[",
    head=HEAD,
    other_heads=JSON_HEADS,
    tail="}",
    other_tails=(', "id": "$ID"}', "}}"),
    between=", ",
    closing="]",
)
MISTRAL = ToolFormat(
    start="[TOOL_CALLS]", head="NAME[ARGS]", other_heads=("NAME[CALL_ID]$ID[ARGS]",), between="[TOOL_CALLS]"
)
# For a model whose chat template knows nothing of tools.
INSTRUCTIONS = """You can call these tools, whose parameters are given as JSON schemas:
<tools>
TOOLS
</tools>

To call one, write:
<tool_call>
{"name": "the tool's name", "arguments": {"a parameter": "its value"}}
</tool_call>
The user then tells you what it returned, and you answer in your own words. If you need no tool, just answer."""


@hookimpl(trylast=True)
def templates() -> dict[str, ToolFormat]:
    return {
        "hermes": HERMES,
        "llama-3": LLAMA_3,
        "mistral-7b": replace(MISTRAL_NEMO, opening=" ["),
        "mistral-nemo": MISTRAL_NEMO,
        "mistral": MISTRAL,
        "generic": replace(HERMES, instructions=INSTRUCTIONS),
    }
