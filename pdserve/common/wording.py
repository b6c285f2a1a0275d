"""The wording that commands and messages of several packages share."""


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, such as "1 node" or "1,024 nodes"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def is_called(name: str, node_id: str, pod: str | None) -> bool:
    """Whether a user who types `name` means this node: by its pod, or by the start of its id. `node-` is optional."""
    if not name:
        return False
    return name == pod or node_id.startswith("node-" + name.removeprefix("node-"))
