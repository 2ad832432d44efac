"""A tokenizer for any chat template, with a token for each byte and for each of the template's markers."""

# ruff: noqa: RUF001 (DeepSeek's tokens have fullwidth bars)

import json
import re
from pathlib import Path

from heddle.api.inputs.template_probe import probe_template
from heddle.core.tokenization.tokenizer import Tokenizer
from heddle.core.toy import toy_tokenizer
from heddle.plugins.tool_formats import templates

OWN_TEMPLATES = {file.stem: file for file in sorted(Path(__file__).with_name("templates").glob("*.jinja"))}

_SPECIAL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]')
_ADDED = re.compile("</?(?:think|tool_call|tool_response|arg_key|arg_value)>")
_END_TOKENS = "<|im_end|>", "<｜end▁of▁sentence｜>", "<|eot_id|>"


class TemplateModel:
    def __init__(self, folder, template):
        """Its files name no end token that the template lacks, so a format's own have to come from the format."""
        self.template = template
        self.theirs = toy_tokenizer()
        self.markers = sorted({*_SPECIAL.findall(template), *_ADDED.findall(template)})
        self.theirs.add_tokens(_SPECIAL.findall(template), special_tokens=True)
        self.theirs.add_tokens(_ADDED.findall(template))
        end_token = next((token for token in _END_TOKENS if token in template), "</s>")
        self.theirs.add_special_tokens({"bos_token": "<s>", "eos_token": end_token})
        self.theirs.chat_template = template
        self.theirs.save_pretrained(folder)
        self.tokenizer = Tokenizer(folder)
        self.traits = probe_template(None, self.tokenizer, templates())
        self.stop_tokens = frozenset(self.traits.with_end_tokens({self.tokenizer.end_token}))

    def their_text(self, messages, tools, **options):
        """As transformers renders it. Messages are as `for_transformers` gives them."""
        return self.theirs.apply_chat_template(messages, tools=tools, tokenize=False, **options)

    def for_transformers(self, turns):
        """A turn is a user's text, or an assistant's reasoning, text and calls. Each call is answered."""
        style = self.traits.style
        messages = []
        count = 0
        for turn in turns:
            if isinstance(turn, str):
                messages.append({"role": "user", "content": turn})
                continue
            reasoning, text, calls = turn
            message = {"role": "assistant", "content": text}
            if reasoning and style.reasoning_place == "content":
                message["content"] = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]
            elif reasoning:
                message["reasoning_content"] = reasoning
            messages.append(message)
            for name, arguments in calls:
                call_id = f"functions.{name}:{count}" if "<|im_middle|>" in self.template else f"abcdefgh{count}"
                written = json.dumps(arguments, ensure_ascii=False) if style.arguments_as_text else arguments
                call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": written}}
                message.setdefault("tool_calls", []).append(call)
                messages.append({"role": "tool", "name": name, "tool_call_id": call_id, "content": f"Result {count}"})
                count += 1
        return messages
