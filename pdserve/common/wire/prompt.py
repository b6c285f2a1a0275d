"""A `Prompt`, to and from its form on the wire."""

from array import array

from pdserve.common.prompt import Prompt
from pdserve.common.wire import node_pb2 as pb

TOKEN_BYTES = 4


def write_prompt(prompt: Prompt) -> pb.Prompt:
    """Packs the tokens as bytes, since a repeated field would take a router 100 ms for a prompt of a million."""
    return pb.Prompt(tokens=array("I", prompt.tokens).tobytes(), salt=prompt.salt)


def read_prompt(message: pb.Prompt) -> Prompt:
    """Bytes that are not whole tokens give a prompt with no tokens, which a node refuses."""
    data = message.tokens
    tokens = [] if len(data) % TOKEN_BYTES else array("I", data).tolist()
    return Prompt(tokens, message.salt)
