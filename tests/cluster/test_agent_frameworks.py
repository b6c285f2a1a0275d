"""The OpenAI Agents SDK and pydantic-ai, as they are, against the real SmolLM2 on a prefill and a decode node.

SmolLM2 was not trained on tools, so each agent requires its first call.
"""

import asyncio
from typing import Literal

import agents
import openai
import pydantic_ai
import pytest
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.reference.checkpoints import SMOLLM2
from tests.support.cluster import up

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

INSTRUCTIONS = "Be brief."
QUESTION = "What is the weather in Paris?"
FOLLOW_UP = "What is the capital of France?"
GREEDY = {"temperature": 0, "max_tokens": 32}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    flags = ["--backend=paddle", "--device=cpu", "--remote-prefill-min-tokens=0"]
    with up(tmp_path_factory.mktemp("agents"), *flags, timeout_s=600) as endpoint:
        yield endpoint
        assert endpoint.node("decode")["kv_bytes_received"] > 0
        assert "Traceback" not in endpoint.process.log


async def test_agents_call_a_tool_and_stream_a_second_turn_through_chat_and_responses(cluster):
    agents.set_tracing_disabled(True)
    # The agents run together, because on a CPU a batch of four costs little more than one sequence.
    async with (
        openai.AsyncOpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0) as client,
        asyncio.TaskGroup() as group,
    ):
        provider = OpenAIProvider(openai_client=client)
        group.create_task(check_agents_sdk(agents.OpenAIChatCompletionsModel(SMOLLM2, client)))
        group.create_task(check_agents_sdk(agents.OpenAIResponsesModel(SMOLLM2, client)))
        group.create_task(check_pydantic_ai(OpenAIChatModel(SMOLLM2, provider=provider)))
        group.create_task(check_pydantic_ai(OpenAIResponsesModel(SMOLLM2, provider=provider)))


def weather_tool(asked_cities):
    def weather(city: Literal["Paris", "Rome"]) -> str:
        """Looks up the weather."""
        asked_cities.append(city)
        return f"It is sunny in {city}."

    return weather


async def check_agents_sdk(model):
    asked_cities = []
    agent = agents.Agent(
        name="forecaster",
        instructions=INSTRUCTIONS,
        model=model,
        tools=[agents.function_tool(weather_tool(asked_cities))],
        model_settings=agents.ModelSettings(tool_choice="required", truncation="auto", **GREEDY),
    )
    first = await agents.Runner.run(agent, QUESTION, max_turns=3)
    assert asked_cities == ["Paris"]
    assert first.final_output

    agent = agent.clone(model_settings=agents.ModelSettings(**GREEDY))
    second = agents.Runner.run_streamed(agent, [*first.to_input_list(), {"role": "user", "content": FOLLOW_UP}])
    events = [event.data async for event in second.stream_events() if event.type == "raw_response_event"]
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == second.final_output
    assert "Paris" in second.final_output


async def check_pydantic_ai(model):
    asked_cities = []

    def settings(context):
        return {**GREEDY, "tool_choice": "auto" if asked_cities else "required"}

    weather = weather_tool(asked_cities)
    agent = pydantic_ai.Agent(model, instructions=INSTRUCTIONS, tools=[weather], model_settings=settings)
    agent.instrument = False
    first = await agent.run(QUESTION)
    assert asked_cities == ["Paris"]
    assert first.output

    async with agent.run_stream(FOLLOW_UP, message_history=first.all_messages()) as second:
        assert "Paris" in await second.get_output()
