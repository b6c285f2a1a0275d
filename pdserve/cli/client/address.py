"""Finds a router's URL and the authority that signs its certificate, for both the admin API and the OpenAI API."""

import ssl
from typing import Annotated
from urllib.parse import urlsplit

from typer import Option

from pdserve.common.errors import UserError
from pdserve.common.runtime.local_token import LocalRouter

CaFile = Annotated[str | None, Option(envvar="PDCTL_CA_FILE", help="The PEM authority of an HTTPS router.")]

LOOPBACK = "127.0.0.1"
_DEFAULT_URL = f"http://{LOOPBACK}:8000"
_DEFAULT_PORTS = {"http": 80, "https": 443}


def router_url(given: str | None, local_routers: list[LocalRouter]) -> str:
    """Returns the given URL, or else that of the user's own router. The result has a scheme, and no /v1."""
    if given:
        url = given
    elif not local_routers:
        url = _DEFAULT_URL
    elif len(local_routers) == 1:
        url = local_routers[0].url
    else:
        urls = ", ".join(router.url for router in local_routers)
        raise UserError(f"you run several routers, so choose one with --url: {urls}")
    if "://" not in url:
        url = f"http://{url}"
    url = url.rstrip("/").removesuffix("/v1")
    host_and_port(url)  # This raises if the URL is not valid.
    return url


def host_and_port(url: str) -> tuple[str, int]:
    """Checks and splits a URL. The usual names of this machine all become 127.0.0.1, so that URLs can be compared."""
    if "@" in url:
        raise UserError("--url must not hold a user name or password, since it is printed")
    try:
        parts = urlsplit(url)
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or parts.port == 0:
            raise ValueError("it must be http://HOST:PORT or https://HOST:PORT")
        host = LOOPBACK if parts.hostname in ("localhost", "0.0.0.0") else parts.hostname
        host.encode("idna")  # A DNS look-up encodes the name so, and would fail later with a traceback.
        return host, parts.port or _DEFAULT_PORTS[parts.scheme]
    except ValueError as error:
        raise UserError(f"--url {url!r} is not valid: {error}") from error


def tls_context(ca_file: str) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise UserError(f"cannot use --ca-file {ca_file}: {error}") from error


def unreachable_error(url: str, cause: object) -> UserError:
    reason = str(cause) or type(cause).__name__
    if "CERTIFICATE_VERIFY_FAILED" in reason:
        return UserError(f"the router at {url} is not trusted ({reason}); give its authority with --ca-file")
    return UserError(f"no router answers at {url} ({reason}); start one with `pdctl up`, or give --url")
