"""The card: what an agent publishes so that peers can reach its pool. It holds no secret."""

import hashlib
import json
from dataclasses import asdict, dataclass, fields
from typing import get_origin

from kvtransfer.errors import TransferError, explain

VERSION = 3


@dataclass(frozen=True)
class Card:
    id: str  # An agent draws a random id when it starts. It also names the agent's Unix socket.
    host: str
    port: int  # This is 0 if none of the agent's paths uses the network.
    num_blocks: int
    block_bytes: int
    heads: int
    paths: list[str]

    def __str__(self) -> str:
        address = f"{self.host}:{self.port}" if self.port else self.host
        return f"{self.id[:8]} at {address}"

    def encode(self) -> bytes:
        return json.dumps({"version": VERSION, **asdict(self)}).encode()

    def digest(self) -> bytes:
        return hashlib.sha256(self.encode()).digest()

    @classmethod
    def decode(cls, data: bytes) -> "Card":
        try:
            values = json.loads(data)
            if values["version"] != VERSION:
                raise TransferError(f"the card has version {values['version']!r}, and this agent speaks {VERSION}")
            for field in fields(cls):
                expected_type = get_origin(field.type) or field.type
                if type(values[field.name]) is not expected_type:
                    raise TypeError(f"{field.name} is {values[field.name]!r}")
            return cls(**{field.name: values[field.name] for field in fields(cls)})
        except (ValueError, KeyError, TypeError) as error:
            raise TransferError(f"the card is malformed ({explain(error)})") from None


def unix_address(agent_id: str) -> str:
    """The address is in the abstract namespace, so that nothing is left on disk however the agent ends."""
    return f"\0kvtransfer-{agent_id}"
