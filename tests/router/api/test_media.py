"""Images and video in each protocol, from a client's request to the sequence that the cluster is asked for."""

import asyncio
import json
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web

from pdserve.common.errors import UserError
from pdserve.engine.client import EngineClient
from pdserve.router.accounts.accounts import LocalAccounts
from pdserve.router.api.app import create_app
from pdserve.router.api.limits import MAX_BODY_BYTES
from pdserve.router.api.protocols.responses import stored
from pdserve.router.fetching.fetcher import Fetcher
from pdserve.router.media.store import media_store
from pdserve.router.text.media_settings import parse_media_limits
from tests.router.api import seeing
from tests.router.api.scripted import serving, soon
from tests.router.api.seeing import as_base64, data_url, film, load_seeing_model, picture, shown
from tests.router.text.tiny_tokenizers import EOS, load_tiny_model
from tests.support.files import file_server

CHAT = "/v1/chat/completions"
ONE, TWO, THREE = picture(1), picture(2), picture(3)  # Only the last is surely taken out of a body as an attachment.
CALL = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]}


def image(data, **fields):
    return {"type": "image_url", "image_url": {"url": data if isinstance(data, str) else data_url(data), **fields}}


def turn(*parts, role="user", **fields):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content, **fields}


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return load_seeing_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def post(http):
    async def post(path, body, status=200):
        response = await http.post(path, json=body)
        reply = await response.json()
        assert response.status == status, reply
        return reply if status == 200 else reply["error"]

    return post


@pytest.fixture
def prompt_of(post, cluster):
    async def prompt_of(*messages, **fields):
        await post(CHAT, {"messages": messages, **fields})
        return shown(cluster.last_request.prompt)

    return prompt_of


@pytest.fixture
def refusal_of(post):
    async def refusal_of(*messages, **fields):
        return (await post(CHAT, {"messages": messages, **fields}, 400))["message"]

    return refusal_of


async def test_media_keep_their_places_in_every_turn_and_count_in_the_usage(client, cluster):
    video = {"type": "video_url", "video_url": {"url": data_url(film())}}
    messages = [
        turn("a", "b", image(THREE), image(ONE), "c"),
        turn(image(TWO), role="assistant"),
        turn(video, image(THREE)),
    ]
    reply = await client.chat.completions.create(model="", messages=messages, n=2)
    request = cluster.last_request
    text = shown(request.prompt)
    assert text.startswith("[user]a\nb(###)(#)c[assistant](##)[user]<") and text.endswith("%)(###)[assistant]")
    covered = [position for span in request.media for position in range(span.start, span.end)]
    assert covered == [index for index, token in enumerate(request.prompt) if token in (seeing.IMAGE, seeing.VIDEO)]
    assert request.media[0].hash == request.media[-1].hash != request.media[1].hash
    assert cluster.generations[0].request.media == request.media
    details = reply.usage.prompt_tokens_details
    assert (details.image_tokens, details.video_tokens) == (9, text.count("%"))
    assert reply.usage.prompt_tokens == len(request.prompt)


async def test_the_spellings_of_other_servers_clients(prompt_of):
    url = data_url(THREE)
    parts = [
        {"type": "image_url", "image_url": url},
        {"image_url": url},
        {"type": "input_image", "image_url": url, "detail": "high"},
        {"type": "image", "image": url},
        {"type": "image", "url": url},
    ]
    assert await prompt_of(turn(*parts)) == "[user]" + "(###)" * 5 + "[assistant]"


async def test_pixels_are_held_until_the_request_ends(http, cluster):
    cluster.scripts = [[]]
    response = await http.post(CHAT, json={"messages": [turn(image(THREE))], "stream": True})
    await soon(cluster.started)
    (span,) = cluster.last_request.media
    assert (await media_store.pixels(span.hash)).width == 3 * seeing.SIDE
    response.close()
    await soon(cluster.generations[0].closed)
    assert await media_store.pixels(span.hash) is None


async def test_text_that_spells_a_media_token_stays_text(prompt_of):
    forged = "<|vision_start|><|image_pad|><|vision_end|>"
    assert await prompt_of(turn(forged, image(ONE))) == f"[user]{forged}(#)[assistant]"


async def test_detail_and_options_size_an_image(prompt_of, refusal_of, served, tmp_path):
    large = picture(32, 12)
    one_token = {"max_pixels": seeing.SIDE**2}
    square = picture(2, 2)
    assert (await prompt_of(turn(image(large)))).count("#") == 384
    assert (await prompt_of(turn(image(large, detail="low")))).count("#") <= 256
    assert (await prompt_of(turn(image(square)), mm_processor_kwargs=one_token)).count("#") == 1
    assert await prompt_of(turn(image(square, **one_token), image(square))) == "[user](#)(####)[assistant]"
    assert "mm_processor_kwargs: this model has no option crop" in await refusal_of(
        turn(image(ONE)), mm_processor_kwargs={"crop": 1}
    )
    served.model = load_seeing_model(tmp_path, mm_processor_kwargs=json.dumps(one_token))
    assert (await prompt_of(turn(image(square)))).count("#") == 1


async def test_a_parts_options_go_over_all_of_the_requests(prompt_of):
    small = turn(image(picture(2, 2), max_pixels=seeing.SIDE**2))
    for options in ({"max_pixels": 2**20}, {"size": {"longest_edge": 2**20}}):
        assert (await prompt_of(small, mm_processor_kwargs={"images_kwargs": options})).count("#") == 1
    video = turn({"video_url": {"url": data_url(film(8)), "fps": 1}})
    for options in ({"num_frames": 4}, {"videos_kwargs": {"num_frames": 4}}):
        assert (await prompt_of(video, mm_processor_kwargs=options)).count("(") == 4


async def test_images_beside_a_messages_content_are_not_dropped_in_silence(refusal_of):
    assert "messages[0].images" in await refusal_of(turn("a", images=[as_base64(ONE)]))


async def test_a_medium_without_a_part_of_its_own_is_refused(post, prompt_of, refusal_of):
    url = data_url(THREE)
    text = {"type": "text", "text": "a"}
    cases = [(text, "image_url"), (text, "video"), (text, "input_audio"), ({"image_url": url}, "video_url")]
    cases += [(image(ONE), name) for name in ("video_url", "image", "url", "file_id", "text")]
    for part, name in cases:
        assert (await refusal_of(turn({**part, name: url}))).startswith(f"messages[0].content[0].{name}: ")
    error = await post("/v1/responses", {"input": [turn({**text, "image_url": url})]}, 400)
    assert error["param"] == "input[0].content[0].image_url"
    block = {**text, "source": {"type": "url", "url": url}}
    error = await post("/v1/messages", {"messages": [turn(block)], "max_tokens": 1}, 400)
    assert error["message"].startswith("messages[0].content[0].source: ")
    unused = {"image_url": {"url": ""}, "video_url": {}, "input_audio": {"data": ""}}
    assert await prompt_of(turn(unused | text, unused | image(ONE))) == "[user]a(#)[assistant]"


async def test_bad_media_get_an_error_that_names_the_part_and_not_its_data(refusal_of):
    secret = "secret" * 2000
    cases = {
        "not valid base64": image(f"data:image/png;base64,{secret}!"),
        "must be in base64": image(f"data:image/png,{secret}"),
        "list of JPEG frames": {"video_url": f"data:video/jpeg;base64,{secret},{secret}"},
        "base64 must begin": image(secret),
        "must begin with http": image("ftp://localhost/secret"),
        "--allowed-local-media-path": image("file:///picture.png?secret"),
        "a URL is required": {"type": "image_url", "image_url": {}},
        "stores no files": {"type": "input_image", "file_id": "secret"},
        "'input_audio' is not supported": {"type": "input_audio"},
        "": image(secret.encode()),
    }
    for problem, part in cases.items():
        message = await refusal_of(turn("a", part))
        assert message.startswith("messages[0].content[1]") and problem in message and "secret" not in message


async def test_models_and_nodes_that_take_only_text(refusal_of, served, cluster, tmp_path_factory):
    cluster.has_encoder = False
    assert "no encoder" in await refusal_of(turn(image(ONE)))
    for model in (
        load_tiny_model(tmp_path_factory.mktemp("text")),
        load_seeing_model(tmp_path_factory.mktemp("off"), limit_mm_per_prompt="image=0,video=0"),
    ):
        served.model = model
        assert "messages[0].content[0]: this model takes text only" in await refusal_of(turn(image(THREE)))
        assert "text only" in await refusal_of(turn(image(ONE)), prompt_token_ids=[1])


async def test_the_limit_on_a_prompts_media(prompt_of, refusal_of, served, tmp_path):
    served.model = load_seeing_model(tmp_path, limit_mm_per_prompt='{"image": {"count": 2, "width": 64}, "audio": 0}')
    assert await prompt_of(turn(image(ONE)), turn(image(ONE))) == "[user](#)[user](#)[assistant]"
    assert "images is 2 (--limit-mm-per-prompt)" in await refusal_of(turn(image(ONE)), turn(image(ONE), image(ONE)))
    assert parse_media_limits("image=3, video=0") == parse_media_limits('{"image.count": 3, "video": 0}')
    for wrong in ("3", '{"image": -1}', '{"picture": 1}', '{"image": true}', "{"):
        with pytest.raises(UserError, match="--limit-mm-per-prompt"):
            parse_media_limits(wrong)


async def test_a_template_that_shows_media_only_in_a_users_turn(prompt_of, refusal_of, served, tmp_path):
    served.model = load_seeing_model(tmp_path, seeing.USER_ONLY)
    assert "leaves out or repeats an image" in await refusal_of(turn(image(ONE), role="system"), turn("a"))
    results = [turn(text, image(data), role="tool", tool_call_id="c") for text, data in (("b", TWO), ("c", ONE))]
    text = await prompt_of(turn("a"), CALL, *results)
    assert text.endswith("[tool]b[tool]c[user](##)(#)[assistant]")


async def test_media_follow_their_turns_when_those_are_moved(prompt_of, served, tmp_path):
    only_first_system = seeing.ANY_TURN.replace("in messages", "in messages if m.role != 'system' or m == messages[0]")
    served.model = load_seeing_model(tmp_path, only_first_system)
    assert await prompt_of(turn(image(ONE)), turn(image(TWO), role="system")) == "[system](##)[user](#)[assistant]"


async def test_a_template_that_takes_only_parts_gets_text_as_a_part(prompt_of, served, tmp_path):
    served.model = load_seeing_model(tmp_path, seeing.PARTS_ONLY)
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    assert await prompt_of(*messages) == "[system]a[user]b[assistant]"


async def test_a_template_whose_placeholder_is_no_token(prompt_of, served, tmp_path):
    source = seeing.ANY_TURN.replace("<|image_pad|>", "<|image@placeholder|>")
    served.model = load_seeing_model(tmp_path, source, {"model_type": "ernie4_5_vl_moe"})
    assert await prompt_of(turn("<|image@placeholder|>", image(ONE))) == "[user]<|image@placeholder|>(####)[assistant]"


async def test_truncation_keeps_or_drops_an_image_whole(prompt_of, cluster):
    message = turn("a", image(THREE), "b", image(TWO), "c")
    for size, expected in {23: "(###)b(##)c", 22: "b(##)c", 17: "(##)c", 16: "c"}.items():
        assert await prompt_of(message, truncate_prompt_tokens=size) == expected + "[assistant]"
        request = cluster.last_request
        assert [request.prompt[span.start - 1] for span in request.media] == [seeing.START] * expected.count("(")
        assert not request.media or request.media[0].origin == request.media[0].start
    assert await prompt_of(message, truncate_prompt_tokens=17, truncation_side="right") == "[user]a(###)b"


async def test_a_video_whose_positions_run_ahead_leaves_less_room(post, cluster, served, tmp_path):
    config = {"model_type": "qwen2_5_vl", "vision_config": {"tokens_per_second": 100}}
    served.model = load_seeing_model(tmp_path, config=config)
    await post(CHAT, {"messages": [turn({"video_url": data_url(film())})]})
    request = cluster.last_request
    last = request.media[-1]
    assert last.time > len(request.prompt)
    node = SimpleNamespace(ready=SimpleNamespace(max_item_tokens=100, max_model_len=cluster.context_tokens))
    prompt = SimpleNamespace(tokens=request.prompt, media=request.media)
    max_len = len(request.prompt) + request.max_tokens
    assert EngineClient.problem_with_media(node, prompt, max_len) is None
    assert "positions" in EngineClient.problem_with_media(node, prompt, max_len + 1)
    body = {"messages": [turn({"video_url": data_url(film())})], "max_tokens": request.max_tokens + 1}
    assert (await post(CHAT, body, 400))["code"] == "context_length_exceeded"
    too_long = {"messages": [turn({"video_url": data_url(film(8))})]}
    assert "no room for an answer" in (await post(CHAT, too_long, 400))["message"]


async def test_token_ids_take_their_media_from_the_messages(prompt_of, refusal_of):
    assert await prompt_of(turn(image(TWO)), prompt_token_ids=[ord("a"), seeing.IMAGE]) == "a##"
    assert "0 placeholders for 1" in await refusal_of(turn(image(TWO)), prompt_token_ids=[ord("a")])


async def test_messages_and_the_routes_that_count_tokens(post, cluster):
    def block(data):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": as_base64(data)}}

    use = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [block(THREE)], "is_error": True}
    body = {"messages": [turn(block(ONE), "a"), turn(use, role="assistant"), turn(result)], "max_tokens": 5}
    reply = await post("/v1/messages", body)
    prompt = cluster.last_request.prompt
    assert shown(prompt).startswith("[user](#)a") and "Error: (###)" in shown(prompt)
    assert (
        (await post("/v1/messages/count_tokens", body))["input_tokens"] == reply["usage"]["input_tokens"] == len(prompt)
    )
    tokenized = await post("/tokenize", {"messages": [turn(image(THREE))]})
    assert shown(tokenized["tokens"]) == "[user](###)[assistant]"
    error = await post("/v1/messages", {**body, "messages": [turn("a"), turn(block(b"no image"))]}, 400)
    assert error["message"].startswith("messages[1].content[0]: ")


async def test_responses_keep_their_images(post, cluster, monkeypatch):
    def item(data):
        return {"role": "user", "content": [{"type": "input_image", "image_url": data_url(data)}]}

    first = await post("/v1/responses", {"input": [item(THREE), item(ONE)]})
    assert first["usage"]["input_tokens_details"]["image_tokens"] == 4
    spans = cluster.last_request.media
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c", "output": item(TWO)["content"]}
    second = await post("/v1/responses", {"input": [call, output], "previous_response_id": first["id"]})
    third = {"input": "a", "previous_response_id": second["id"]}
    await post("/v1/responses", third)
    assert cluster.last_request.media[:2] == spans and cluster.last_request.media[2].num_tokens == 2

    cluster.context_tokens = 30
    await post("/v1/responses", {"input": [item(THREE), item(TWO)], "truncation": "auto"})
    assert shown(cluster.last_request.prompt) == "[user](##)[assistant]"

    cluster.context_tokens = 512
    monkeypatch.setattr(stored, "MAX_STORED_MEDIA_BYTES", len(THREE))
    assert "set store to false" in (await post("/v1/responses", third, 413))["message"]
    await post("/v1/responses", {**third, "store": False})


async def test_urls_are_fetched_once_in_every_protocol(cluster, get_model):
    async def send_picture(request):
        return web.Response(body=TWO)

    async with file_server(send_picture) as server:
        app = create_app(cluster, get_model, fetcher=Fetcher(f"127.0.0.1:{server.port}"))
        url = f"http://127.0.0.1:{server.port}/a.png"
        bodies = {
            CHAT: {"messages": [turn(image(url), image(url))]},
            "/v1/responses": {"input": [turn(*[{"type": "input_image", "image_url": url}] * 2)]},
            "/v1/messages": {"messages": [turn(*[{"type": "image", "source": {"type": "url", "url": url}}] * 2)]},
        }
        async with serving(app) as base, aiohttp.ClientSession(base) as http:
            for path, body in bodies.items():
                assert (await http.post(path, json={**body, "max_tokens": 5})).status == 200
                assert shown(cluster.last_request.prompt) == "[user](##)(##)[assistant]"
        assert len(server.requests) == 3


async def test_a_client_that_leaves_a_count_of_tokens_ends_its_fetch(cluster, get_model):
    started, ended = asyncio.Event(), asyncio.Event()

    class StuckFetcher:
        async def fetch(self, url, **_):
            started.set()
            try:
                await asyncio.sleep(20)
            finally:
                ended.set()

    app = create_app(cluster, get_model, fetcher=StuckFetcher())
    async with serving(app) as base, aiohttp.ClientSession(base) as http:
        counting = asyncio.create_task(http.post("/tokenize", json={"messages": [turn(image("file:///a.png"))]}))
        await soon(started)
        counting.cancel()
        await soon(ended)


async def test_only_media_may_take_a_body_over_the_limit_on_text(http, cluster):
    padded = data_url(THREE + bytes(MAX_BODY_BYTES))

    async def status_of(message):
        return (await http.post(CHAT, json={"messages": [message]})).status

    assert await status_of(turn(image(padded))) == 200
    assert await status_of(turn(padded)) == 413
    assert await status_of({**turn("a"), "url": padded}) == 413


async def test_a_router_that_takes_no_media_keeps_the_limit_on_text(http, cluster, served, tmp_path):
    body = json.dumps({"messages": [turn(image(THREE + bytes(MAX_BODY_BYTES)))]}).encode()

    async def chunks():
        yield body

    async def check_refused():
        declared = {"content-length": str(MAX_BODY_BYTES + 1), "connection": "close"}
        for response in (await http.post(CHAT, headers=declared), await http.post(CHAT, data=chunks())):
            assert response.status == 413 and f"{MAX_BODY_BYTES} bytes" in await response.text()

    cluster.has_encoder = False
    await check_refused()
    cluster.has_encoder = True
    served.model = load_seeing_model(tmp_path, limit_mm_per_prompt="image=0,video=0")
    await check_refused()


async def test_base64_that_is_no_medium_reaches_the_model_as_it_was_sent(post):
    arguments = {"url": data_url(THREE), "data": "x" * 9000 + '"'}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    text = shown((await post("/tokenize", {"messages": [turn(image(THREE)), call]}))["tokens"])
    assert json.dumps(arguments) in text and "(###)" in text


async def test_a_burst_of_photos_takes_turns_in_the_memory_and_leaves_room_for_text(cluster, get_model):
    cluster.scripts = [[]]
    body = {"messages": [turn(image(THREE + bytes(2**20)))]}
    app = create_app(cluster, get_model, request_memory_mib=8)
    async with serving(app) as base, aiohttp.ClientSession(base) as http:
        photos = [asyncio.create_task(http.post(CHAT, json=body)) for _ in range(7)]
        await soon(cluster.started)
        assert (await http.post("/tokenize", json={"prompt": "a"})).status == 200
        for number in range(len(photos)):
            while len(cluster.generations) == number:
                cluster.started.clear()
                await soon(cluster.started)
            assert len(cluster.generations) - number <= 3  # Half of the memory has room for no more.
            cluster.generations[number].steps.put_nowait([EOS])
        assert [response.status for response in await asyncio.gather(*photos)] == [200] * 7


async def test_media_tokens_count_against_a_keys_limit(cluster, get_model, tmp_path):
    keys = tmp_path / "keys.yaml"
    keys.write_text("version: 1\nkeys:\n- {name: a, key: sk-a, tokens_per_minute: 100}\n")
    app = create_app(cluster, get_model, accounts=LocalAccounts(keys_file=str(keys)))
    async with serving(app) as base, aiohttp.ClientSession(base, headers={"authorization": "Bearer sk-a"}) as http:
        response = await http.post(CHAT, json={"messages": [turn(image(picture(32, 12)))]})
        assert response.status == 429 and "404 tokens" in await response.text()


async def test_two_keys_with_one_file_in_flight_have_their_own_pixels(cluster, get_model, tmp_path):
    keys = tmp_path / "keys.yaml"
    keys.write_text("version: 1\nkeys: [{key: sk-a}, {key: sk-b}]")
    cluster.scripts = [[]]
    body = {"messages": [turn(image(THREE))], "stream": True}
    app = create_app(cluster, get_model, accounts=LocalAccounts(keys_file=str(keys)))
    async with serving(app) as base, aiohttp.ClientSession(base) as http:
        responses = [await http.post(CHAT, json=body, headers={"authorization": f"Bearer sk-{key}"}) for key in "aab"]
        first, again, other = (generation.request.media[0].hash for generation in cluster.generations)
        assert first == again != other
        responses[2].close()
        await soon(cluster.generations[2].closed)
        assert await media_store.pixels(first) and await media_store.pixels(other) is None
