"""Where a router is and how it is trusted, for the admin API and the OpenAI API alike."""

import ssl
from typing import Annotated
from urllib.parse import urlsplit

from typer import Option

from pdserve.common.errors import UserError
from pdserve.common.runtime.local_token import LocalRouter

CaFile = Annotated[str | None, Option(envvar="PDCTL_CA_FILE", help="The PEM authority of an HTTPS router.")]

_DEFAULT_URL = "http://127.0.0.1:8000"


def router_url(given: str | None, local: list[LocalRouter]) -> str:
    """The one given, or else that of the user's own router. It has a scheme, and no /v1."""
    if not given and len(local) > 1:
        raise UserError(f"you run several routers, so choose one with --url: {', '.join(each.url for each in local)}")
    url = given or (local[0].url if local else _DEFAULT_URL)
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    endpoint(url)
    return url


def endpoint(url: str) -> tuple[str, int]:
    """The host and port, with the names of this machine made one."""
    if "@" in url:
        raise UserError("--url must not hold a user name or password, since it is printed")
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("it must be http://HOST:PORT or https://HOST:PORT")
        host = "127.0.0.1" if parts.hostname in ("localhost", "0.0.0.0") else parts.hostname
        host.encode("idna")  # as a look-up would
        return host, parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError as error:
        raise UserError(f"--url {url!r} is not valid: {error}") from error


def trusting(ca_file: str) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise UserError(f"cannot use --ca-file {ca_file}: {error}") from error


def unreachable(url: str, cause: object) -> UserError:
    reason = str(cause) or type(cause).__name__
    if "CERTIFICATE_VERIFY_FAILED" in reason:
        return UserError(f"the router at {url} is not trusted ({reason}); give its authority with --ca-file")
    return UserError(f"no router answers at {url} ({reason}); start one with `pdctl up`, or give --url")
