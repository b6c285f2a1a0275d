"""`pdctl chat`: a conversation with the served model, in the terminal."""

import contextlib
import io
import json
import re
import sys
from typing import Annotated, Any, TextIO

from typer import Option

from pdserve.cli.address import CaFile, unreachable
from pdserve.cli.api_client import Api, ApiKey, Url
from pdserve.cli.terminal import printable
from pdserve.common.errors import UserError

_UNDECODED = re.compile("[\udc80-\udcff]")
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

    api = Api(url, api_key, ca_file)
    messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    options = {"model": model, "max_tokens": max_tokens, "temperature": temperature}
    fields = {name: value for name, value in options.items() if value is not None}

    def take_turn(text: str) -> None:
        """A turn that fails or is stopped is left out of the conversation."""
        if _UNDECODED.search(text):
            raise UserError(f"the message is not text in {sys.stdin.encoding}")
        turn = {"role": "user", "content": text}
        answer = asyncio.run(_print_answer(api, {**fields, "messages": [*messages, turn], "stream": True}))
        messages.extend([turn, {"role": "assistant", "content": answer}])

    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # or one bad byte would cost the lines that were read with it
    if quick is not None or not sys.stdin.isatty():
        for line in filter(str.strip, sys.stdin) if quick is None else [quick]:
            take_turn(line.rstrip("\r\n"))
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  It gives `input` editing and a history.
    print(f"Talking to {api.url}. Ctrl-C stops an answer, and Ctrl-D leaves.")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if (line := input("> ")).strip():
                try:
                    with contextlib.suppress(KeyboardInterrupt):
                        take_turn(line)
                except UserError as error:
                    print(f"error: {error}", file=sys.stderr)
    print()


async def _print_answer(api: Api, body: dict[str, Any]) -> str:
    import aiohttp

    pieces: list[str] = []
    try:
        async with api.session() as http, http.post(f"{api.url}/v1/chat/completions", json=body) as response:
            if response.status != 200 or response.content_type != "text/event-stream":
                raise api.refusal(response.status, await response.read())
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                if "error" in (chunk := json.loads(line[6:])):
                    raise UserError(printable(chunk["error"]["message"]))
                for choice in chunk["choices"]:
                    _show(choice["delta"].get("reasoning_content") or "", sys.stderr)
                    pieces.append(choice["delta"].get("content") or "")
                    _show(pieces[-1], sys.stdout)
    except (aiohttp.ClientError, TimeoutError) as error:
        raise unreachable(api.url, error) from error
    finally:
        if pieces:
            print(flush=True)
    return "".join(pieces)


def _show(text: str, file: TextIO) -> None:
    print(_TERMINAL_CODES.sub("", text), end="", file=file, flush=True)
