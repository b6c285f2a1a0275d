"""Opens a channel: each side proves that it knows the token, which never crosses the wire.

The signatures cover both nonces, the lender's card with its address, and the kind of socket. So they are of no use
on another connection, to another lender, or to a process that takes a remote lender's Unix name and relays over TCP.
"""

import hmac
import secrets
import socket

from kvtransfer.card import Card, unix_address
from kvtransfer.channel import Channel
from kvtransfer.errors import StalledError, TransferError

_FIELD_BYTES = 32  # of a nonce, a card's digest and a signature alike


def dial(card: Card, token: str, *, local: bool, patience_s: float) -> Channel:
    """The borrower's side, over the lender's Unix socket if `local` and over TCP otherwise."""
    channel = Channel(_connect_unix(card, patience_s) if local else _connect_tcp(card, patience_s), patience_s)
    try:
        if channel.receive_bytes(_FIELD_BYTES) != card.digest():
            raise TransferError("another agent answers at the card's address")
        own_nonce = secrets.token_bytes(_FIELD_BYTES)
        transcript = _socket_kind(channel) + card.digest() + channel.receive_bytes(_FIELD_BYTES) + own_nonce
        channel.send_bytes(own_nonce + _sign(token, b"borrower", transcript))
        if not hmac.compare_digest(channel.receive_bytes(_FIELD_BYTES), _sign(token, b"lender", transcript)):
            raise TransferError("the two agents have different tokens")
    except BaseException:
        channel.close()
        raise
    return channel


def admit(channel: Channel, card: Card, token: str) -> None:
    """The lender's side. It signs nothing for a caller who has not signed first."""
    challenge = card.digest() + secrets.token_bytes(_FIELD_BYTES)
    channel.send_bytes(challenge)
    transcript = _socket_kind(channel) + challenge + channel.receive_bytes(_FIELD_BYTES)
    if not hmac.compare_digest(channel.receive_bytes(_FIELD_BYTES), _sign(token, b"borrower", transcript)):
        channel.send_bytes(bytes(_FIELD_BYTES))
        raise PermissionError("the caller has a different token")
    channel.send_bytes(_sign(token, b"lender", transcript))


def _socket_kind(channel: Channel) -> bytes:
    return b" unix " if channel.is_local else b" tcp "


def _sign(token: str, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(token.encode(), b"kvtransfer " + role + transcript, "sha256")


def _connect_unix(card: Card, patience_s: float) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(patience_s)
    try:
        connection.connect(unix_address(card.id))
    except OSError as error:
        connection.close()
        if isinstance(error, ConnectionRefusedError):
            raise TransferError("the lender is not running on this machine, in this network namespace") from None
        raise
    return connection


def _connect_tcp(card: Card, patience_s: float) -> socket.socket:
    try:
        return socket.create_connection((card.host, card.port), patience_s)
    except TimeoutError:
        raise StalledError(f"no connection within {patience_s:g} s") from None
