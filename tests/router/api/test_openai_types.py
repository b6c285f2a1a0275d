"""Our routes against the request and answer types in OpenAI's own client."""

import openai
import pytest
from openai.types import Completion, completion_create_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from pdserve.router.api.parsing.schema import ChatRequest, CompletionRequest
from pdserve.router.api.parsing.unsupported import UNSUPPORTED_FIELDS
from pdserve.router.api.protocols.responses.schema import ResponseRequest
from pdserve.router.streams.generation import GenerationError
from tests.router.api.scripted import events_of

HI = [{"role": "user", "content": "Hi"}]
# Labels, hints, and options of features that are refused.
IGNORED = {
    *("user", "safety_identifier", "service_tier", "store", "storage_routing", "access_programs"),
    *("prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("background_options", "image", "max_tool_calls"),
}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (completion_create_params.CompletionCreateParamsBase, CompletionRequest),
        (chat_params.CompletionCreateParamsBase, ChatRequest),
        (response_create_params.ResponseCreateParamsBase, ResponseRequest),
    ],
)
def test_each_field_is_honoured_refused_or_known_to_be_harmless(theirs, ours):
    assert theirs.__annotations__.keys() - {*ours.__struct_fields__, *UNSUPPORTED_FIELDS, *IGNORED} == set()


async def test_answers_have_all_that_the_types_require(http):
    chat = {"messages": HI, "logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": True}}
    whole = await http.post("/v1/completions", json={"prompt": "Hi", "logprobs": 2})
    assert Completion.model_validate_json(await whole.read()).choices[0].text == "Hello"
    whole = await http.post("/v1/chat/completions", json=chat)
    assert ChatCompletion.model_validate_json(await whole.read()).choices[0].message.content == "Hello"
    stream = await http.post("/v1/chat/completions", json=chat | {"stream": True})
    assert list(map(ChatCompletionChunk.model_validate, events_of(await stream.text())))[-1].usage.total_tokens


async def test_moderation_is_refused_and_not_passed_over(client):
    with pytest.raises(openai.BadRequestError, match="moderation"):
        await client.chat.completions.create(model="default", messages=HI, moderation={"model": "any"})


async def test_the_client_does_not_repeat_a_request_that_crashes_engines(client, cluster):
    cluster.scripts = [[GenerationError("this request crashed an engine")]]
    with pytest.raises(openai.InternalServerError, match="crashed"):
        await client.with_options(max_retries=2).chat.completions.create(model="default", messages=HI)
    assert len(cluster.generations) == 1
