"""The built-in tool-call formats. A model gets the first one that its chat template is seen to write."""

# ruff: noqa: RUF001 (DeepSeek's tokens have fullwidth bars)

from msgspec.structs import replace

from heddle.api.plugin import GemmaArguments, PythonArguments, TaggedArguments, ToolFormat, hookimpl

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
NEMOTRON_NANO_2 = replace(MISTRAL_NEMO, start="<TOOLCALL>", other_tails=("}}",), closing="]</TOOLCALL>")

QWEN_XML = ToolFormat(
    start="<tool_call>",
    opening="\n",
    head="<function=NAME>\n",
    arguments=TaggedArguments(
        before_key="<parameter=",
        before_value=(">\n",),
        after_value=("\n</parameter>\n", "</parameter>\n"),
        end="</function>",
    ),
    tail="\n</tool_call>",
    between="\n<tool_call>\n",
    ends_reasoning=True,
)
SEED_OSS = replace(
    QWEN_XML,
    start="<seed:tool_call>",
    arguments=TaggedArguments(
        before_key="<parameter=", before_value=(">",), after_value=("</parameter>\n",), end="</function>"
    ),
    tail="\n</seed:tool_call>",
    between="\n<seed:tool_call>\n",
)
# GLM-4.5 writes a newline after each closing tag, and GLM-4.7 none.
GLM = ToolFormat(
    start="<tool_call>",
    head="NAME",
    arguments=TaggedArguments(
        before_key="<arg_key>",
        before_value=("</arg_key><arg_value>", "</arg_key>\n<arg_value>"),
        after_value=("</arg_value>", "</arg_value>\n"),
        end="</tool_call>",
    ),
    between="<tool_call>",
    end_tokens=("<|observation|>", "<|user|>"),
)
GEMMA_4 = ToolFormat(
    start="<|tool_call>",
    head="call:NAME",
    arguments=GemmaArguments('<|"|>'),
    tail="<tool_call|>",
    between="<|tool_call>",
    ends_reasoning=True,
    end_tokens=("<|tool_response>", "<turn|>"),
)
LFM2 = ToolFormat(
    start="<|tool_call_start|>",
    opening="[",
    head="NAME",
    arguments=PythonArguments(),
    between=", ",
    closing="]<|tool_call_end|>",
    sign="List of tools: ",
)
OLMO_3 = ToolFormat(
    start="<function_calls>", head="NAME", arguments=PythonArguments(), between="\n", closing="</function_calls>"
)
KIMI_K2 = ToolFormat(
    start="<|tool_calls_section_begin|>",
    head="<|tool_call_begin|>functions.NAME:$NUMBER<|tool_call_argument_begin|>",
    tail="<|tool_call_end|>",
    between="",
    closing="<|tool_calls_section_end|>",
    ends_reasoning=True,
    end_tokens=("<|im_end|>",),
    call_id="functions.NAME:$NUMBER",
    sign="<|im_system|>tool_declare<|im_middle|>",
)
# The recipient stands before or after the channel, and the content's type may be left out.
HARMONY_HEADS = tuple(
    f"{header}{content_type}<|message|>"
    for channel in ("commentary", "analysis")
    for header in (f" to=functions.NAME<|channel|>{channel}", f"<|channel|>{channel} to=functions.NAME")
    for content_type in (" json", " <|constrain|>json", "<|constrain|>json", " code", "")
)
HARMONY = ToolFormat(
    head=HARMONY_HEADS[0], other_heads=HARMONY_HEADS[1:], in_channels=True, end_tokens=("<|call|>", "<|return|>")
)


def deepseek(head: str, tail: str, between: str, sign: str | None = None) -> ToolFormat:
    """Its templates leave it to the system message to show the tools."""
    start, closing = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    head = f"<｜tool▁call▁begin｜>{head}"
    tail = f"{tail}<｜tool▁call▁end｜>"
    example = f'{start}{head.replace("NAME", "tool_name")}{{"parameter": "value"}}{tail}{closing}'
    return ToolFormat(
        start=start,
        head=head,
        tail=tail,
        between=between,
        closing=closing,
        sign=sign,
        listing=f"## Tools\nYou can call these tools:\n\nTOOLS\nWrite a call in exactly this form:\n{example}",
        listed_tool="### NAME\nDescription: DESCRIPTION\n\nParameters: PARAMETERS\n",
    )


def dsml(section: str, space: str = "") -> ToolFormat:
    """DeepSeek's XML, from V3.2 on."""
    mark = f"｜DSML｜{space}"
    return ToolFormat(
        start=f"<{mark}{section}>",
        opening="\n",
        head=f'<{mark}invoke name="NAME">\n',
        arguments=TaggedArguments(
            before_key=f'<{mark}parameter name="',
            before_value=('" string="true">',),
            before_other_value=('" string="false">',),
            after_value=(f"</{mark}parameter>\n",),
            end=f"</{mark}invoke>",
        ),
        between="\n",
        closing=f"\n</{mark}{section}>",
        ends_reasoning=True,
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
        "hermes": replace(HERMES, sign='<tool_call>\n{"name": '),
        "llama-3": LLAMA_3,
        "mistral-7b": replace(MISTRAL_NEMO, opening=" ["),
        "mistral-nemo": MISTRAL_NEMO,
        "mistral": MISTRAL,
        "nemotron-nano-2": NEMOTRON_NANO_2,
        "qwen-xml": QWEN_XML,
        "seed-oss": SEED_OSS,
        "glm": GLM,
        "gemma-4": GEMMA_4,
        "lfm2": LFM2,
        "olmo-3": OLMO_3,
        "kimi-k2": KIMI_K2,
        "harmony": HARMONY,
        "deepseek-v3": deepseek("function<｜tool▁sep｜>NAME\n```json\n", "\n```", "\n", "<｜tool▁outputs▁begin｜>"),
        "deepseek-v3.1": deepseek("NAME<｜tool▁sep｜>", "", ""),
        "deepseek-v3.2": dsml("function_calls"),
        "deepseek-v4": dsml("tool_calls"),
        "deepseek-v4.1": dsml("calls", " "),
        "generic": replace(HERMES, instructions=INSTRUCTIONS),
    }
