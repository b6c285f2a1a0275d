"""The exchange that opens every call to a node, in which both sides prove that they know the cluster token. Pure.

1. The caller's metadata has a nonce, the id and address that it dialled, and a signature of those.
2. The node's metadata has a nonce of its own, its registry record if that was asked for, and a signature of all so far.
3. The caller's first message has a signature of the same.

A signature is an HMAC with the token as its key, so the token is never sent. The last two cover both nonces, so a
recording is of no use. A node signs only for its own id and address, so a member that relays to it proves nothing. The
first signature admits nobody: it keeps a stranger from getting a signature to test guesses at the token against.
"""

import hmac
import secrets
from collections.abc import Iterable
from typing import Any

import msgspec

from pdserve.common.registry.records import Member

Metadata = tuple[tuple[str, bytes], ...]

WRONG_TOKEN = "the cluster token is wrong or missing"

_NONCE_BYTES = 16
# gRPC takes any bytes as the value of a name that ends in -bin.
_CALLER_FIELDS = ("node-bin", "address-bin", "wants-record-bin", "nonce-bin")
_NODE_FIELDS = ("record-bin", "nonce-bin")
_SIGNATURE_FIELD = "signature-bin"


class ProofError(ConnectionError):
    """The other side of a call has not proved that it is who it should be."""


class CallerProof:
    """The caller's side of one call. With a `record`, the node must also confirm that the record is its own."""

    def __init__(self, token: str, node_id: str, address: str, record: Member | None) -> None:
        self._token = token
        self._record = record
        wants_record = b"yes" if record else b""
        self._fields = [node_id.encode(), address.encode(), wants_record, secrets.token_bytes(_NONCE_BYTES)]

    def opening(self) -> Metadata:
        return _write_metadata(_CALLER_FIELDS, self._fields, _sign(self._token, "opening", self._fields))

    def answer(self, reply: Iterable[tuple[str, Any]]) -> bytes:
        """Checks the node's proof, and returns the caller's."""
        node_fields, signature = _read_metadata(_NODE_FIELDS, reply)
        transcript = self._fields + node_fields
        if not hmac.compare_digest(signature, _sign(self._token, "node", transcript)):
            raise ProofError("it did not prove that it knows the cluster token")
        node_record, _nonce = node_fields
        if self._record and not _is_same_record(node_record, self._record):
            raise ProofError("its record in the registry is not the one that it wrote")
        return _sign(self._token, "caller", transcript)


class NodeProof:
    """The node's side of one call. It raises `ProofError` for an opening that deserves no reply."""

    def __init__(self, token: str, member: Member, opening: Iterable[tuple[str, Any]]) -> None:
        caller_fields, signature = _read_metadata(_CALLER_FIELDS, opening)
        if not hmac.compare_digest(signature, _sign(token, "opening", caller_fields)):
            raise ProofError(WRONG_TOKEN)
        node_id, address, wants_record, _nonce = caller_fields
        if node_id != member.id.encode():
            raise ProofError("another node has this address now")
        if address != member.address.encode():
            raise ProofError("the node was called at an address that is not its own")
        self._token = token
        record = msgspec.json.encode(member) if wants_record else b""
        self._fields = [record, secrets.token_bytes(_NONCE_BYTES)]
        self._transcript = caller_fields + self._fields

    def reply(self) -> Metadata:
        return _write_metadata(_NODE_FIELDS, self._fields, _sign(self._token, "node", self._transcript))

    def check(self, answer: bytes) -> None:
        if not hmac.compare_digest(answer, _sign(self._token, "caller", self._transcript)):
            raise ProofError(WRONG_TOKEN)


def _is_same_record(encoded: bytes, record: Member) -> bool:
    """Records are compared once decoded, because a later release may add fields that this one passes over."""
    try:
        return msgspec.json.decode(encoded, type=Member) == record
    except msgspec.DecodeError:
        return False


def _sign(token: str, step: str, fields: list[bytes]) -> bytes:
    # MessagePack gives each field's length, so no two lists have the same bytes.
    return hmac.digest(token.encode(), msgspec.msgpack.encode(["pdserve call", step, *fields]), "sha256")


def _write_metadata(names: tuple[str, ...], fields: list[bytes], signature: bytes) -> Metadata:
    return (*zip(names, fields, strict=True), (_SIGNATURE_FIELD, signature))


def _read_metadata(names: tuple[str, ...], metadata: Iterable[tuple[str, Any]]) -> tuple[list[bytes], bytes]:
    """Returns the named fields and the signature. A missing one comes back as empty bytes."""
    values = dict(tuple(metadata))
    return [values.get(name, b"") for name in names], values.get(_SIGNATURE_FIELD, b"")
