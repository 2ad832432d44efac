"""The built-in tool-call formats. A model gets the first one that its chat template is seen to write."""

from msgspec.structs import replace

from heddle.api.plugin import ToolFormat, hookimpl

HEAD = '{"name": "NAME", "arguments": '
HERMES = ToolFormat(start="<tool_call>", opening="\n", head=HEAD, tail="}\n</tool_call>", between="\n<tool_call>\n")
MISTRAL = ToolFormat(start="[TOOL_CALLS]", opening="[", head=HEAD, tail="}", between=", ", closing="]")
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
        "llama-3": ToolFormat(head='{"name": "NAME", "parameters": ', tail="}"),
        "mistral-7b": replace(MISTRAL, opening=" ["),
        "mistral-nemo": MISTRAL,
        "mistral": ToolFormat(start="[TOOL_CALLS]", head="NAME[ARGS]", between="[TOOL_CALLS]"),
        "generic": replace(HERMES, instructions=INSTRUCTIONS),
    }
