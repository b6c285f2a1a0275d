"""Gives every failure the status and JSON shape that the route's clients expect: OpenAI's, or Anthropic's."""

from collections.abc import Mapping
from typing import Literal, TypedDict

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pdserve.router.streams.generation import (
    ClusterError,
    GenerationError,
    OverloadedError,
    RulesError,
    UnavailableError,
)

# A message may quote the request, which can run to megabytes.
_MAX_MESSAGE_CHARS = 2000
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# Guards refuse a request before it reaches a route, so the path decides the shape of an error.
_ANTHROPIC_PATH = "/v1/messages"
# OpenAI and vLLM have these routes and we do not. Their 404 names the feature, so that it is not taken for a wrong URL.
_MISSING_FEATURES = {
    "/v1/embeddings": "embeddings",
    "/pooling": "embeddings",
    "/v1/load_lora_adapter": "LoRA adapters",
    "/v1/unload_lora_adapter": "LoRA adapters",
}


class Failure(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(TypedDict):
    error: Failure


class AnthropicFailure(TypedDict):
    type: str
    message: str


class AnthropicErrorReply(TypedDict):
    type: Literal["error"]
    error: AnthropicFailure


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        kind: str | None = None,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        default_kind = "server_error" if status >= 500 else "invalid_request_error"
        self.kind = kind or _ERROR_TYPES.get(status, default_kind)
        self.param = param
        self.code = code
        self.headers = headers

    def rename_param(self, names: Mapping[str, str]) -> None:
        """Makes an error about a field of the internal request name the field that the client sent."""
        if self.param is not None and self.param in names:
            self.message = self.message.replace(self.param, names[self.param], 1)
            self.param = names[self.param]

    def body(self) -> ErrorReply:
        message = self._printable_message()
        return {"error": {"message": message, "type": self.kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> AnthropicErrorReply:
        message = self._printable_message()
        if self.code == "context_length_exceeded":
            # This is Anthropic's wording. Clients search the message for it to decide whether to shorten a history.
            message = f"prompt is too long: {message}"
        default_type = "api_error" if self.status >= 500 else "invalid_request_error"
        error_type = _ANTHROPIC_ERROR_TYPES.get(self.status, default_type)
        return {"type": "error", "error": {"type": error_type, "message": message}}

    def body_for(self, path: str) -> ErrorReply | AnthropicErrorReply:
        return self.anthropic_body() if has_anthropic_errors(path) else self.body()

    def response(self, path: str) -> Response:
        content = msgspec.json.encode(self.body_for(path))
        return Response(content, status_code=self.status, headers=self.headers, media_type="application/json")

    def _printable_message(self) -> str:
        return self.message[:_MAX_MESSAGE_CHARS].encode(errors="replace").decode()


def has_anthropic_errors(path: str) -> bool:
    return path == _ANTHROPIC_PATH or path.startswith(f"{_ANTHROPIC_PATH}/")


def invalid(param: str, problem: str, *, code: str | None = None) -> ApiError:
    """Returns a 400 about the field `param`. The message names the field too, since many clients show nothing else."""
    return ApiError(400, f"{param}: {problem}", param=param, code=code)


def unsupported(param: str, problem: str = "this route does not support this feature; leave it out") -> ApiError:
    return invalid(param, problem, code="unsupported_parameter")


def too_long(param: str, max_model_len: int, problem: str) -> ApiError:
    # This is OpenAI's wording. Clients search the message for it to decide whether to shorten a conversation.
    message = f"This model's maximum context length is {max_model_len} tokens. However, {problem}."
    return ApiError(400, message, param=param, code="context_length_exceeded")


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case OverloadedError():
            headers = {"Retry-After": str(error.retry_after_s)}
            return ApiError(429, str(error) or "every queue is full", code="overloaded", headers=headers)
        case UnavailableError():
            return ApiError(503, str(error) or "no node is ready", code="unavailable")
        case RulesError():
            return ApiError(400, str(error), code="unsatisfiable")
        case GenerationError():
            # OpenAI's clients repeat a 500 twice unless told not to, and this request may be one that crashes engines.
            headers = {"x-should-retry": "false"}
            return ApiError(500, str(error) or "generation failed", code="generation_failed", headers=headers)
        case HTTPException():
            return ApiError(error.status_code, str(error.detail), headers=error.headers)
        case RequestValidationError():
            first_error = error.errors()[0]
            param = ".".join(str(part) for part in first_error["loc"][1:])
            return invalid(param or "body", first_error["msg"])
        case ClientDisconnect():
            return ApiError(400, "the connection closed before the request's end")
    return ApiError(500, "internal error; the router's log has the cause")


def install_error_handlers(app: FastAPI) -> None:
    # Starlette raises an error again after the handler for `Exception`, so only unforeseen ones reach the log.
    for kind in (ApiError, ClusterError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle_error)


async def _handle_error(request: Request, cause: Exception) -> Response:
    error = as_api_error(cause)
    if isinstance(cause, HTTPException):
        error.message = f"{error.message}: {request.method} {request.scope['path']}"
        if feature := _MISSING_FEATURES.get(request.scope["path"]):
            error.message += f"; {feature} are not supported"
    return error.response(request.scope["path"])
