"""The engine's front without any workers: it takes a chat with images as far as its tasks' tokens."""

import asyncio

import pytest

from heddle.api.config.settings import EngineSettings
from heddle.api.engine import preparation, resolve, validation
from heddle.api.engine.model import LoadedModel, ServedModel
from heddle.api.engine.opening.description import chosen_template, describe_model
from heddle.api.inputs.templates import TemplateCatalog
from heddle.api.plugin import ApiError, Caller, Chat, Job, Message, Options
from heddle.plugins import templates, tool_formats
from heddle.scheduler.messages import Ready
from heddle.scheduler.multihost.cluster import Cluster

CATALOG = TemplateCatalog(templates.templates(), tool_formats.templates())


class Front:
    def __init__(self, folder, context=4096, **settings):
        settings = EngineSettings(model=str(folder), device="cpu", draft="off", **settings)
        with resolve.find_model(settings, Cluster()) as candidate:
            config = candidate.downloaded()
        self.info, self.tokenizer = describe_model(settings, config, chosen_template(settings, CATALOG), CATALOG)
        self.model = ServedModel("toy", LoadedModel(self.info, self.tokenizer, None, Ready(context, context, "")))

    def prompt(self, chat, caller="", options=None, **fields):
        """`chat` may be only the content of a user's message."""
        chat = chat if isinstance(chat, Chat) else Chat([Message("user", chat)])
        request = validation.validate(self.model, Job([chat], options or Options(), **fields), Caller(caller))
        return asyncio.run(preparation.prepare(request)).prompts[0].prompt

    def text(self, chat, **fields):
        return self.tokenizer.spell(self.prompt(chat, **fields).tokens)

    def refusal(self, chat, **fields):
        with pytest.raises(ApiError) as caught:
            self.prompt(chat, **fields)
        assert caught.value.status == 400
        return caught.value
