"""Describes the server under test: where it is, what it serves and how a request to it is written."""

from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

import aiohttp
import msgspec

from pdserve.bench.load.requests import Request
from pdserve.bench.load.stream import error_message
from pdserve.bench.report.wording import printable
from pdserve.common.errors import UserError

# Each of these words is one token in the usual vocabularies, so a text prompt has about the length asked for.
_WORDS = (  # noqa: SIM905
    "time year day way man world life hand part child eye place work week case point home water room area money story "
    "fact month book job word side kind head house friend hour game line end law car city name team idea body back "
    "face level door art war party result change reason moment air force food land power music paper table light road"
).split()
_MODELS_TIMEOUT_S = 30


@dataclass(frozen=True)
class Target:
    url: str
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    chat: bool = False
    text_prompts: bool = False
    timeout_s: float = 600.0
    max_model_len: int | None = None
    simulated: bool = False  # A pdserve router reports this if it has nodes on the sim backend.

    @property
    def api_url(self) -> str:
        return self.url.rstrip("/").removesuffix("/v1") + "/v1"

    @property
    def endpoint(self) -> str:
        return self.api_url + ("/chat/completions" if self.chat else "/completions")

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key.strip()}"} if self.api_key else {}

    def fits(self, input_len: int, output_len: int) -> bool:
        return self.max_model_len is None or input_len + output_len <= self.max_model_len

    def encode(self, request: Request) -> bytes:
        prompt: list[int] | str = request.prompt
        if self.chat or self.text_prompts:
            prompt = " ".join([_WORDS[token % len(_WORDS)] for token in request.prompt])
        body: dict[str, object] = {"model": self.model}
        if self.chat:
            body["messages"] = [{"role": "user", "content": prompt}]
        else:
            body["prompt"] = prompt
        body |= {
            "max_tokens": request.max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return msgspec.json.encode(body)


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None
    simulated: bool = False


class _Models(msgspec.Struct):
    data: list[_Model]


async def resolve(target: Target) -> Target:
    """Checks that the server answers, and fills in the model and its max_model_len from /v1/models."""
    _check_flags(target)
    url = target.api_url + "/models"
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_MODELS_TIMEOUT_S)) as session,
            session.get(url, headers=target.headers, allow_redirects=False) as response,
        ):
            status = response.status
            body = await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        cause = printable(str(error)) or f"no answer in {_MODELS_TIMEOUT_S} s"
        raise UserError(f"cannot reach {url}: {cause}; start the server or check --url") from error
    if status in (401, 403):
        raise UserError(f"{url} answered HTTP {status}: {error_message(body)}; check --api-key")
    try:
        models = msgspec.json.decode(body, type=_Models).data
    except (msgspec.DecodeError, UnicodeDecodeError):
        models = []  # Not every server has the list, and a run that names its model can do without.
    if not target.model and not models:
        raise UserError(f"{url} lists no model (HTTP {status}: {error_message(body)}); check --url or give --model")
    name = target.model or models[0].id
    listed_max_len = next((model.max_model_len for model in models if model.id == name), None)
    # Every listed model counts, because a name that is not listed, such as "default", can also reach it.
    simulated = any(model.simulated for model in models)
    return replace(target, model=name, max_model_len=target.max_model_len or listed_max_len, simulated=simulated)


def _check_flags(target: Target) -> None:
    try:
        parts = urlsplit(target.url)
        _ = parts.port  # urlsplit checks the port only when it is read.
    except ValueError as error:
        raise UserError(f"--url is not a URL: {error}") from None
    if parts.username is not None:
        raise UserError("--url must not hold a user name or password, since it is printed; use --api-key")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise UserError(f"--url must look like http://HOST:PORT, not {target.url!r}")
    if parts.query or parts.fragment:
        raise UserError("--url must have no query or fragment, since routes are appended to it")
    if target.model and not target.model.isprintable():
        raise UserError("--model holds a control character, or bytes that are not UTF-8")
    if target.api_key and not target.api_key.strip().isprintable():
        raise UserError("--api-key holds a line break or another control character")
