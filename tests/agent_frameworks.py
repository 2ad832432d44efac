"""`agent_frameworks.py URL MODEL` runs a streamed tool loop and a typed answer through each framework and dialect."""

import asyncio
import sys
from typing import Literal

import pydantic

URL, MODEL = sys.argv[1:]
QUESTION = "What is the weather in Paris?"
asked = []


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Oslo"]


def weather(city: Literal["Paris", "Oslo"]) -> str:
    """Tells a city's weather."""
    asked.append(city)
    return "It is 21 degrees and sunny."


def report(name, answer, place):
    assert asked and answer and isinstance(place, Place), (name, asked, answer, place)
    print(name, asked, repr(answer), place)
    asked.clear()


async def agents_sdk():
    import agents
    import openai

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{URL}/v1", api_key="none")
    for kind in (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel):
        model = kind(MODEL, client)
        how = dict(temperature=0, max_tokens=80)
        forced = agents.ModelSettings(tool_choice="required", parallel_tool_calls=False, **how)
        agent = agents.Agent("a", model=model, tools=[agents.function_tool(weather)], model_settings=forced)
        async for _ in (run := agents.Runner.run_streamed(agent, QUESTION)).stream_events():
            pass
        typed = agents.Agent("b", model=model, output_type=Place, model_settings=agents.ModelSettings(**how))
        report(kind.__name__, run.final_output, (await agents.Runner.run(typed, QUESTION)).final_output)


async def langchain():
    from langchain_anthropic import ChatAnthropic
    from langchain_core.tools import tool
    from langchain_ollama import ChatOllama
    from langchain_openai import ChatOpenAI

    how = dict(model=MODEL, temperature=0, api_key="none", max_tokens=80)
    for model in (
        ChatOpenAI(base_url=f"{URL}/v1", **how),
        ChatOpenAI(base_url=f"{URL}/v1", use_responses_api=True, **how),
        ChatAnthropic(base_url=URL, **how),
    ):
        first, *rest = model.bind_tools([weather], tool_choice="weather").stream(QUESTION)
        message = sum(rest, first)
        answer = model.bind_tools([weather]).invoke([QUESTION, message, tool(weather).invoke(message.tool_calls[0])])
        report(type(model).__name__, answer.text, model.with_structured_output(Place).invoke(QUESTION))
    model = ChatOllama(base_url=URL, model=MODEL, temperature=0, num_predict=40, validate_model_on_init=True)
    assert "".join(piece.text for piece in model.bind_tools([weather]).stream("Say hello."))
    assert isinstance(model.with_structured_output(Place).invoke(QUESTION), Place)


async def pydantic_agents():
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=f"{URL}/v1", api_key="none")
    how = dict(temperature=0, max_tokens=80)
    for model in (
        OpenAIChatModel(MODEL, provider=provider),
        OpenAIResponsesModel(MODEL, provider=provider),
        AnthropicModel(MODEL, provider=AnthropicProvider(base_url=URL, api_key="none")),
    ):
        first = await Agent(model, output_type=weather, model_settings=how).run(QUESTION)
        agent = Agent(model, tools=[weather], model_settings=how | {"tool_choice": "none"})  # a small model would loop
        async with agent.run_stream("Is it warm?", message_history=first.all_messages()) as run:
            answer = await run.get_output()
        report(
            type(model).__name__,
            answer,
            (await Agent(model, output_type=Place, model_settings=how).run(QUESTION)).output,
        )


async def main():
    for each in (agents_sdk, langchain, pydantic_agents):
        await each()


asyncio.run(main())
