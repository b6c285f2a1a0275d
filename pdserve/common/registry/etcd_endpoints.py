"""Checks the etcd endpoints and TLS files that a user gives."""

import ipaddress
import re
import ssl
from pathlib import Path

import grpc

from pdserve.common.errors import UserError

DEFAULT_PORT = 2379

_ENDPOINT = re.compile(r"(?:(?P<scheme>https?)://)?(?P<host>[\w.-]+|\[[0-9a-fA-F:.]+\])(?::(?P<port>[0-9]{1,5}))?/?")


def parse_endpoint(endpoint: str) -> tuple[str, bool]:
    """Returns `host:port`, and whether the scheme asks for TLS."""
    if "@" in endpoint:
        raise UserError("an etcd endpoint cannot hold a user or password; give them separately")
    match = _ENDPOINT.fullmatch(endpoint)
    port = int(match["port"] or DEFAULT_PORT) if match else 0
    if not match or not 0 < port < 65536:
        raise UserError(f"etcd endpoint {endpoint!r} is not HOST:PORT, http://HOST:PORT or https://HOST:PORT")
    return f"{match['host']}:{port}", match["scheme"] == "https"


def is_loopback(address: str) -> bool:
    """`address` is `host:port`. No name but localhost counts, since what a name resolves to can change."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def tls_credentials(ca_file: str | None, cert_file: str | None, key_file: str | None) -> grpc.ChannelCredentials:
    if bool(cert_file) != bool(key_file):
        raise UserError("an etcd client certificate and its key must be given together")
    try:
        authority = Path(ca_file).read_bytes() if ca_file else None
        key = Path(key_file).read_bytes() if key_file else None
        certificate = Path(cert_file).read_bytes() if cert_file else None
    except OSError as error:
        raise UserError(f"cannot read the etcd TLS file {error.filename}: {error.strerror}") from error
    # gRPC accepts any bytes here, and later fails every call without saying why.
    checker = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if ca_file:
            checker.load_verify_locations(ca_file)
    except ssl.SSLError as error:
        raise UserError(f"the etcd CA file {ca_file} holds no PEM certificate") from error
    try:
        if cert_file:
            checker.load_cert_chain(cert_file, key_file, password="")
    except ssl.SSLError as error:
        raise UserError(f"{cert_file} and {key_file} are not a PEM certificate and its unencrypted key") from error
    return grpc.ssl_channel_credentials(root_certificates=authority, private_key=key, certificate_chain=certificate)
