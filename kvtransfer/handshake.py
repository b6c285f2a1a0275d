"""Opens a channel with a mutual HMAC challenge. Each side proves that it knows the token, which is never sent.

The signatures cover both nonces, the lender's card with its address, and the kind of socket. So they are of no use
on another connection, to another lender, or to a process that takes a remote lender's Unix name and relays over TCP.
"""

import hmac
import secrets
import socket

from kvtransfer.card import Card, unix_address
from kvtransfer.channel import Channel
from kvtransfer.errors import StalledError, TransferError

_FIELD_BYTES = 32  # A nonce, a card's digest and a signature all have this size.


def connect(card: Card, token: str, *, local: bool, timeout_s: float) -> Channel:
    """Runs the borrower's side, over the lender's Unix socket if `local` and over TCP otherwise."""
    connection = _connect_unix(card, timeout_s) if local else _connect_tcp(card, timeout_s)
    channel = Channel(connection, timeout_s)
    try:
        if channel.receive_bytes(_FIELD_BYTES) != card.digest():
            raise TransferError("another agent answers at the card's address")
        lender_nonce = channel.receive_bytes(_FIELD_BYTES)
        borrower_nonce = secrets.token_bytes(_FIELD_BYTES)
        transcript = _socket_kind(channel) + card.digest() + lender_nonce + borrower_nonce
        channel.send_bytes(borrower_nonce + _sign(token, b"borrower", transcript))
        lender_signature = channel.receive_bytes(_FIELD_BYTES)
        if not hmac.compare_digest(lender_signature, _sign(token, b"lender", transcript)):
            raise TransferError("the two agents have different tokens")
    except BaseException:
        channel.close()
        raise
    return channel


def accept(channel: Channel, card: Card, token: str) -> None:
    """Runs the lender's side. It signs nothing for a caller who has not signed first."""
    lender_nonce = secrets.token_bytes(_FIELD_BYTES)
    channel.send_bytes(card.digest() + lender_nonce)
    borrower_nonce = channel.receive_bytes(_FIELD_BYTES)
    transcript = _socket_kind(channel) + card.digest() + lender_nonce + borrower_nonce
    borrower_signature = channel.receive_bytes(_FIELD_BYTES)
    if not hmac.compare_digest(borrower_signature, _sign(token, b"borrower", transcript)):
        channel.send_bytes(bytes(_FIELD_BYTES))
        raise PermissionError("the caller has a different token")
    channel.send_bytes(_sign(token, b"lender", transcript))


def _socket_kind(channel: Channel) -> bytes:
    return b" unix " if channel.is_local else b" tcp "


def _sign(token: str, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(token.encode(), b"kvtransfer " + role + transcript, "sha256")


def _connect_unix(card: Card, timeout_s: float) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(timeout_s)
    try:
        connection.connect(unix_address(card.id))
    except OSError as error:
        connection.close()
        if isinstance(error, ConnectionRefusedError):
            raise TransferError("the lender is not running on this machine, in this network namespace") from None
        raise
    return connection


def _connect_tcp(card: Card, timeout_s: float) -> socket.socket:
    try:
        return socket.create_connection((card.host, card.port), timeout_s)
    except TimeoutError:
        raise StalledError(f"no connection within {timeout_s:g} s") from None
