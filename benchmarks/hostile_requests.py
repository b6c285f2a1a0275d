"""Requests at the edges of the stated limits, and just past them, for `benchmarks.isolation`."""

import json
import random
import string
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.shapes import random_prompt

CONTEXT = 2**20 + 4096
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"


@dataclass(frozen=True)
class Case:
    name: str
    route: str
    body: dict | bytes
    status: int = 200
    stall_s: float = 0.0  # how long the client reads nothing after the headers
    leaves: bool = False  # The client hangs up after its stall.
    is_long: bool = False  # The case takes many minutes.
    follows: bool = False  # The request continues the response of the case before it.
    headers: bytes = b""


def letters(count: int) -> str:
    """Returns random letters, each of which is one token."""
    return "".join(random.choices(string.ascii_lowercase, k=count))


def chat(content: str = "hello", **fields: object) -> dict:
    return {"messages": [{"role": "user", "content": content}], "ignore_eos": True, "max_tokens": 4, **fields}


def completion(prompt: object, **fields: object) -> dict:
    return {"prompt": prompt, "ignore_eos": True, "max_tokens": 4, **fields}


def within_limits() -> Iterator[Case]:
    scored = {"logprobs": True, "top_logprobs": 20}
    stops = [" " + letters(1023) for _ in range(64)]
    yield Case("n=200, top 20, stalled", CHAT, chat(n=200, max_tokens=1200, stream=True, **scored), stall_s=22)
    yield Case("n=1024, top 20, stalled", CHAT, chat(n=1024, max_tokens=100, stream=True, **scored), stall_s=5)
    yield Case("n=1024, 64 stops, stalled", CHAT, chat(n=1024, max_tokens=400, stream=True, stop=stops), stall_s=8)
    yield Case("n=1024, client leaves", CHAT, chat(n=1024, max_tokens=8192, stream=True), stall_s=2, leaves=True)
    yield Case("2**23 scores, whole", CHAT, chat(n=1024, max_tokens=390, **scored), stall_s=2)
    yield Case("2**23 tokens, whole", COMPLETIONS, completion("a", n=1024, max_tokens=8192, logprobs=0), is_long=True)
    yield Case("n=1024 of 2,048 tokens", COMPLETIONS, completion(random_prompt(2048), n=1024, return_token_ids=True))
    yield Case("256 prompts, echoed", COMPLETIONS, completion([letters(8000) for _ in range(256)], echo=True))
    yield Case("256 tiny prompts, n=4", COMPLETIONS, completion([[1]] * 256, n=4))
    longest = random_prompt(2**20)
    yield Case("2**20 token ids", COMPLETIONS, completion(longest, return_token_ids=True))
    yield Case("the same, cached, n=2", COMPLETIONS, completion(longest, n=2, echo=True))
    yield Case("2**20 prompt scores", COMPLETIONS, completion(longest, echo=True, logprobs=0))
    streamed = completion(random_prompt(49_000), echo=True, logprobs=20, prompt_logprobs=20, stream=True)
    yield Case("the same, top 20, streamed", COMPLETIONS, streamed, stall_s=2)
    yield Case("a chat of 2**20 tokens", CHAT, chat(letters(2**20 - 100)))
    turns = [{"role": "user", "content": [{"type": "text", "text": letters(10)}] * 5}] * 8192
    yield Case("8,192 messages in parts", CHAT, chat(messages=turns))
    schema = {"type": "object", "properties": {letters(8): {"type": "string"} for _ in range(8)}}
    tools = [{"type": "function", "function": {"name": f"f{number}", "parameters": schema}} for number in range(512)]
    yield Case("512 tools, one required", CHAT, chat(tools=tools, tool_choice="required"))
    yield Case("n=128, 4,096 biases", CHAT, chat(n=128, logit_bias=dict.fromkeys(map(str, range(4096)), 1)))
    yield Case("1,024 bad words", CHAT, chat(n=64, bad_words=[letters(3) for _ in range(1024)]))
    yield Case("2**18 strings", CHAT, chat(padding={f"k{number}": 1 for number in range(2**18 - 20)}))
    yield Case("2**15 objects to a template", CHAT, chat(chat_template_kwargs={"a": [{"b": 0.5}] * (2**15 - 20)}))
    yield Case("8 MB of escapes", CHAT, chat(padding='é"\\' * 800_000))
    yield Case("/tokenize, 2**20", "/tokenize", {"prompt": letters(2**20), "return_token_strs": True})
    yield Case("/detokenize, 2**20", "/detokenize", {"tokens": longest})
    items = [{"role": "user", "content": letters(30)}] * 8192
    yield Case("a response to 8,192 items", RESPONSES, {"input": items, "max_output_tokens": 4})
    for turn in (2, 3):
        yield Case(f"its turn {turn}", RESPONSES, {"input": items, "max_output_tokens": 4}, follows=True)
    described = {"type": "function", "name": "f", "parameters": {"description": "a" * 8_000_000}}
    yield Case("8 MB of tools, too long", RESPONSES, {"input": "a", "tools": [described], "stream": True}, status=400)


def past_limits() -> Iterator[Case]:
    yield Case("50 MB of headers", CHAT, chat(), status=431, headers=b"cookie: " + b"a" * 50_000_000 + b"\r\n")
    yield Case("a body of 9 MB", CHAT, chat("a" * 9_000_000), status=413)
    yield Case("9 MB to /admin", "/admin/role", {"node": "a" * 9_000_000}, status=413)
    yield Case("n=1025", CHAT, chat(n=1025), status=400)
    yield Case("over 2**23 tokens", CHAT, chat(n=1024, max_tokens=8193), status=400)
    yield Case("over 2**23 scores", CHAT, chat(n=1024, max_tokens=391, logprobs=True, top_logprobs=20), status=400)
    yield Case("n times the prompt", COMPLETIONS, completion(random_prompt(2049), n=1024), status=400)
    yield Case("8 MB of text", CHAT, chat(letters(8_000_000)), status=400)
    yield Case("4 million token ids", COMPLETIONS, b'{"prompt":[' + b"1," * 4_000_000 + b"1]}", status=400)
    yield Case("2 million strings", COMPLETIONS, b'{"prompt":[' + b'"a",' * 2_000_000 + b'"a"]}', status=400)
    yield Case("deep nesting", CHAT, b"[" * 8_000_000, status=400)
    ids = json.dumps(completion(random_prompt(2**20))).encode()
    yield Case("NaN after 2**20 ids", COMPLETIONS, ids[:-1] + b', "temperature": NaN}', status=400)
