"""`pdctl chat` and `pdctl complete`, which stream the served model's answers to the terminal."""

import contextlib
import io
import json
import sys
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from pdserve.cli.client.address import CaFile, unreachable_error
from pdserve.cli.client.openai_api import ApiKey, OpenAiApi, Url
from pdserve.cli.terminal import print_model_text, printable, require_text
from pdserve.common.errors import UserError

_Model = Annotated[str | None, Option("--model", "--model-name", help="The model to ask for.")]
_MaxTokens = Annotated[int | None, Option(min=1, help="The most tokens in an answer.")]
_Temperature = Annotated[float | None, Option(min=0, help="0 is greedy.", show_default="the model's")]


def chat(
    quick: Annotated[str | None, Option("--quick", "-q", help="Send this one message, and exit.")] = None,
    system_prompt: Annotated[str | None, Option(help="The system message.")] = None,
    model: _Model = None,
    max_tokens: _MaxTokens = None,
    temperature: _Temperature = None,
    url: Url = None,
    api_key: ApiKey = None,
    ca_file: CaFile = None,
) -> None:
    """Talk to the model, a line for each turn. Ctrl-C stops an answer, and Ctrl-D leaves."""
    import asyncio

    api = OpenAiApi(url, api_key, ca_file)
    messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    fields = _given_fields(model=model, max_tokens=max_tokens, temperature=temperature)

    def take_turn(text: str) -> None:
        """Sends one message. A turn that fails or is stopped is left out of the conversation."""
        require_text(text, "the message")
        turn = {"role": "user", "content": text}
        answer = asyncio.run(_print_answer(api, "chat/completions", {**fields, "messages": [*messages, turn]}))
        messages.extend([turn, {"role": "assistant", "content": answer}])

    _take_turns(api.url, None if quick is None else quick.rstrip("\r\n"), take_turn)


def complete(
    quick: Annotated[str | None, Option("--quick", "-q", help="Send this one prompt, and exit.")] = None,
    model: _Model = None,
    max_tokens: _MaxTokens = None,
    temperature: _Temperature = None,
    url: Url = None,
    api_key: ApiKey = None,
    ca_file: CaFile = None,
) -> None:
    """Have the model continue each line, with no chat template. Ctrl-C stops an answer, and Ctrl-D leaves."""
    import asyncio

    api = OpenAiApi(url, api_key, ca_file)
    fields = _given_fields(model=model, max_tokens=max_tokens, temperature=temperature)

    def take_turn(text: str) -> None:
        require_text(text, "the prompt")
        asyncio.run(_print_answer(api, "completions", {**fields, "prompt": text}))

    _take_turns(api.url, quick, take_turn)


def _given_fields(**options: object) -> dict[str, object]:
    return {name: value for name, value in options.items() if value is not None}


def _take_turns(url: str, quick: str | None, take_turn: Callable[[str], None]) -> None:
    """Calls `take_turn` with the text of --quick, or else with each line of the input."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        # With strict decoding, one bad byte would also lose the good lines that were read in the same buffer.
        sys.stdin.reconfigure(errors="surrogateescape")
    if quick is not None:
        take_turn(quick)
    elif sys.stdin.isatty():
        _run_interactively(url, take_turn)
    else:
        for line in sys.stdin:
            if line.strip():
                take_turn(line.rstrip("\r\n"))


def _run_interactively(url: str, take_turn: Callable[[str], None]) -> None:
    with contextlib.suppress(ImportError):  # Some builds of Python have no readline.
        import readline  # noqa: F401  Importing it gives `input` line editing and a history.
    print(f"Talking to {url}. Ctrl-C stops an answer, and Ctrl-D leaves.")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            line = input("> ")
            if not line.strip():
                continue
            try:
                take_turn(line)
            except KeyboardInterrupt:
                pass  # During an answer, Ctrl-C stops only that answer.
            except UserError as error:
                print(f"error: {error}", file=sys.stderr)
    print()


async def _print_answer(api: OpenAiApi, route: str, body: dict[str, Any]) -> str:
    """Streams the answer to stdout and its reasoning to stderr, and returns the answer."""
    import aiohttp

    pieces: list[str] = []
    try:
        async with api.session() as http, http.post(f"{api.url}/v1/{route}", json={**body, "stream": True}) as response:
            if response.status != 200 or response.content_type != "text/event-stream":
                raise api.response_error(response.status, await response.read())
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise UserError(printable(chunk["error"]["message"]))
                for choice in chunk["choices"]:
                    delta = choice.get("delta", {})  # A completion has `text` instead.
                    print_model_text(delta.get("reasoning_content") or "", sys.stderr)
                    pieces.append(delta.get("content") or choice.get("text") or "")
                    print_model_text(pieces[-1])
    except (aiohttp.ClientError, TimeoutError) as error:
        raise unreachable_error(api.url, error) from error
    finally:
        if pieces:
            print(flush=True)
    return "".join(pieces)
