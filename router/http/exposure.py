"""Tells whoever starts a router who can reach it, and whether a key guards it."""

import ipaddress
import socket
from urllib.parse import urlsplit

from pdserve.common.settings import RouterSettings
from pdserve.common.wire.channels import join_address


def describe_exposure(url: str, settings: RouterSettings) -> str:
    """Only the port is taken from the listener's `url`, because that URL shows a wildcard as a loopback address."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    # The host may be a name, or another spelling of a wildcard, such as 0.
    socket_address = socket.getaddrinfo(settings.host, None, family)[0][4]
    host = ipaddress.ip_address(socket_address[0])
    if host.is_loopback:
        reach = "which only this machine can reach"
    elif host.is_unspecified:
        reach = "which is every address of this machine"
    else:
        reach = "which other machines may reach"
    if settings.api_key or settings.api_keys_file:
        guard = "An API key guards it."
    else:
        guard = "No API key guards it, so whoever reaches it can use the model; set one with --api-key."
    return f"It is bound to {join_address(str(host), urlsplit(url).port or 0)}, {reach}. {guard}"
