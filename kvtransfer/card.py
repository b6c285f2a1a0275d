"""The card: what an agent publishes so that peers can reach its pool. It holds no secret."""

import hashlib
import json
from dataclasses import asdict, dataclass, fields

from kvtransfer.errors import TransferError, explain

VERSION = 3


@dataclass(frozen=True)
class Card:
    id: str  # made at each start; also names the agent's Unix socket
    host: str
    port: int  # 0 where no path needs the network
    num_blocks: int
    block_bytes: int
    heads: int
    paths: list[str]

    def __str__(self) -> str:
        return f"{self.id[:8]} at {self.host}" + (f":{self.port}" if self.port else "")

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
                if type(values[field.name]) is not getattr(field.type, "__origin__", field.type):
                    raise TypeError(f"{field.name} is {values[field.name]!r}")
            return cls(**{field.name: values[field.name] for field in fields(cls)})
        except (ValueError, KeyError, TypeError) as error:
            raise TransferError(f"the card is malformed ({explain(error)})") from None


def unix_address(agent_id: str) -> str:
    """In the abstract namespace, so that nothing is left on disk however the agent ends."""
    return f"\0kvtransfer-{agent_id}"
