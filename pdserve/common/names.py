"""How people name nodes in commands."""


def is_called(name: str, node_id: str, pod: str | None) -> bool:
    """By its pod, or by the start of its id, with or without `node-`."""
    return bool(name) and (name == pod or node_id.startswith("node-" + name.removeprefix("node-")))
