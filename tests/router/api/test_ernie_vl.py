"""Chats with ERNIE-4.5-VL and PaddleOCR-VL, through short templates that have the habits of the published ones."""

import pytest
from tokenizers import AddedToken

from tests.router.api.seeing import data_url, film, picture
from tests.router.text.tiny_tokenizers import EOS, VOCAB_SIZE, byte_level_tokenizer, load_tiny_model

SIGNS = {"<|IMAGE_START|>": "(", "<|IMAGE_END|>": ")", "<|IMAGE_PLACEHOLDER|>": "#"}
SIGNS |= {"<|VIDEO_START|>": "[", "<|VIDEO_END|>": "]"}
PLACEHOLDER = 263

# It knows only OpenAI's types of parts, writes placeholders that are no tokens, and has its own switch for thinking.
ERNIE_THINKING = (
    "{% if tools %}Call these in <tool_call>: {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type == 'image_url' %}<|IMAGE_START|><|image@placeholder|><|IMAGE_END|>"
    "{% elif part.type == 'video_url' %}<|VIDEO_START|><|video@placeholder|><|VIDEO_END|>{{ part.video_url.subtitles }}"
    "{% endif %}{% endfor %}{% endif %}{{ m.tool_calls | tojson if m.tool_calls }}; {% endfor %}"
    "assistant: <think>{% if options is defined and options.thinking_mode == 'close' %}</think>{% endif %}"
)
# It takes only lists of parts, and puts a turn's images before its text.
PADDLEOCR = (
    "{% for m in messages %}{{ m.role }}: "
    "{% for part in m.content if part.type == 'image' %}<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>{% endfor %}"
    "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}; {% endfor %}assistant: "
)
IMAGE = {"type": "image_url", "image_url": {"url": data_url(picture(2))}}
QUESTION = [{"role": "user", "content": [{"type": "text", "text": "What?"}, IMAGE]}]
TOOLS = [{"type": "function", "function": {"name": "zoom", "parameters": {"type": "object"}}}]


def load_model(folder, config, template):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens([AddedToken(token, special=True) for token in [*SIGNS, "<think>", "</think>"]])
    files = {
        "config.json": {"vocab_size": VOCAB_SIZE, "vision_config": {"patch_size": 16}, **config},
        "preprocessor_config.json": {"min_pixels": 1024},
        "video_preprocessor_config.json": {"min_pixels": 1024, "min_frames": 2, "draw_on_frames": False},
        "tokenizer_config.json": {"eos_token": "</s>", "chat_template": template},
    }
    return load_tiny_model(folder, tokenizer, files)


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    config = {"model_type": "ernie4_5_moe_vl", "im_patch_id": PLACEHOLDER}
    return load_model(tmp_path_factory.mktemp("model"), config, ERNIE_THINKING)


@pytest.fixture
def chat(client, cluster, served):
    async def chat(messages, answer="", **fields):
        """Returns the prompt, with short signs for the tokens of media, and the reply."""
        tokenizer = served.model.tokenizer
        cluster.scripts = [[[*tokenizer.encode(answer, add_special_tokens=False).ids, EOS]]]
        reply = await client.chat.completions.create(model="default", messages=messages, extra_body=fields)
        prompt = tokenizer.decode(cluster.last_request.prompt, skip_special_tokens=False)
        for token, sign in SIGNS.items():
            prompt = prompt.replace(token, sign)
        return prompt, reply.choices[0].message

    return chat


async def test_ernie_sees_images_and_video_and_reasons(chat):
    video = {"type": "video_url", "video_url": {"url": data_url(film(seconds=1))}}
    prompt, message = await chat([{"role": "user", "content": [IMAGE, video]}], "Hm.\n</think>\n\nNoise.")
    assert prompt == "user: (##)[####]; assistant: <think>"
    assert (message.reasoning_content.strip(), message.content) == ("Hm.", "Noise.")


async def test_ernie_calls_a_tool_and_sees_the_image_that_it_returns(chat):
    answer = 'Closer.\n</think>\n\n<tool_call>\n{"name": "zoom", "arguments": {"x": 1}}\n</tool_call>\n'
    _, message = await chat(QUESTION, answer, tools=TOOLS)
    (call,) = message.tool_calls
    assert (call.function.name, call.function.arguments, message.content) == ("zoom", '{"x": 1}', None)

    result = {"role": "tool", "tool_call_id": call.id, "content": [IMAGE]}
    prompt, _ = await chat([*QUESTION, message.to_dict(), result], tools=TOOLS)
    assert prompt.endswith("; tool: (##); assistant: <think>")


@pytest.mark.parametrize(
    "off",
    [
        {"enable_thinking": False},
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"options": {"thinking_mode": "close"}}},
    ],
)
async def test_ernies_thinking_turns_off(chat, off):
    prompt, message = await chat(QUESTION, "Noise.", **off)
    assert prompt == "user: What?(##); assistant: <think></think>"
    assert message.content == "Noise."


async def test_paddleocr_gets_its_image_before_its_task(chat, served, tmp_path):
    served.model = load_model(tmp_path, {"model_type": "paddleocr_vl", "image_token_id": PLACEHOLDER}, PADDLEOCR)
    prompt, _ = await chat([{"role": "system", "content": "Read."}, *QUESTION])
    assert prompt == "system: Read.; user: (##)What?; assistant: "
