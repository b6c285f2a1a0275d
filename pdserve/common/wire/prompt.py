"""A `Prompt`, to and from its form on the wire."""

from array import array

import msgspec

from pdserve.common.media import MediaSpan
from pdserve.common.prompt import Prompt
from pdserve.common.wire import node_pb2 as pb

TOKEN_BYTES = 4


def write_prompt(prompt: Prompt) -> pb.Prompt:
    """Packs the tokens as bytes, since a repeated field would take a router 100 ms for a prompt of a million."""
    return pb.Prompt(
        tokens=array("I", prompt.tokens).tobytes(),
        salt=prompt.salt,
        media=[pb.MediaSpan(**msgspec.structs.asdict(span)) for span in prompt.media],
        media_source=prompt.media_source,
    )


def read_prompt(message: pb.Prompt) -> Prompt:
    """Bytes that are not whole tokens give a prompt with no tokens, which a node refuses."""
    data = message.tokens
    tokens = [] if len(data) % TOKEN_BYTES else array("I", data).tolist()
    media = tuple(MediaSpan(*(getattr(span, name) for name in MediaSpan.__struct_fields__)) for span in message.media)
    return Prompt(tokens, salt=message.salt, media=media, media_source=message.media_source)
