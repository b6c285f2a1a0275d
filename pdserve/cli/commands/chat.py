"""`pdctl chat`: a conversation with the served model, in the terminal."""

import contextlib
import io
import json
import re
import sys
from collections.abc import Callable
from typing import Annotated, Any, TextIO

from typer import Option

from pdserve.cli.client.address import CaFile, unreachable_error
from pdserve.cli.client.openai_api import ApiKey, OpenAiApi, Url
from pdserve.cli.terminal import printable
from pdserve.common.errors import UserError

# The "surrogateescape" error handler turns each byte that it cannot decode into one of these.
_UNDECODED_BYTES = re.compile("[\udc80-\udcff]")
_TERMINAL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(
    quick: Annotated[str | None, Option("--quick", "-q", help="Send this one message, and exit.")] = None,
    system_prompt: Annotated[str | None, Option(help="The system message.")] = None,
    model: Annotated[str | None, Option("--model", "--model-name", help="The model to ask for.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The most tokens in an answer.")] = None,
    temperature: Annotated[float | None, Option(min=0, help="0 is greedy.", show_default="the model's")] = None,
    url: Url = None,
    api_key: ApiKey = None,
    ca_file: CaFile = None,
) -> None:
    """Talk to the model, a line for each turn. Ctrl-C stops an answer, and Ctrl-D leaves."""
    import asyncio

    api = OpenAiApi(url, api_key, ca_file)
    messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    options = {"model": model, "max_tokens": max_tokens, "temperature": temperature}
    fields = {name: value for name, value in options.items() if value is not None}

    def take_turn(text: str) -> None:
        """Sends one message. A turn that fails or is stopped is left out of the conversation."""
        if _UNDECODED_BYTES.search(text):
            raise UserError(f"the message is not text in {sys.stdin.encoding}")
        turn = {"role": "user", "content": text}
        body = {**fields, "messages": [*messages, turn], "stream": True}
        answer = asyncio.run(_print_answer(api, body))
        messages.extend([turn, {"role": "assistant", "content": answer}])

    if isinstance(sys.stdin, io.TextIOWrapper):
        # With strict decoding, one bad byte would also lose the good lines that were read in the same buffer.
        sys.stdin.reconfigure(errors="surrogateescape")
    if quick is not None:
        take_turn(quick.rstrip("\r\n"))
    elif sys.stdin.isatty():
        _run_interactively(api.url, take_turn)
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


async def _print_answer(api: OpenAiApi, body: dict[str, Any]) -> str:
    """Streams the answer to stdout and its reasoning to stderr, and returns the answer."""
    import aiohttp

    pieces: list[str] = []
    try:
        async with api.session() as http, http.post(f"{api.url}/v1/chat/completions", json=body) as response:
            if response.status != 200 or response.content_type != "text/event-stream":
                raise api.response_error(response.status, await response.read())
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise UserError(printable(chunk["error"]["message"]))
                for choice in chunk["choices"]:
                    _print_text(choice["delta"].get("reasoning_content") or "", sys.stderr)
                    pieces.append(choice["delta"].get("content") or "")
                    _print_text(pieces[-1], sys.stdout)
    except (aiohttp.ClientError, TimeoutError) as error:
        raise unreachable_error(api.url, error) from error
    finally:
        if pieces:
            print(flush=True)
    return "".join(pieces)


def _print_text(text: str, file: TextIO) -> None:
    print(_TERMINAL_CODES.sub("", text), end="", file=file, flush=True)
