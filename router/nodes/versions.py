"""Which nodes answer to a name while they disagree on the model behind it. Pure.

The rule depends only on what the nodes say, so every router and worker comes to the same choice.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable

from pdserve.common.identity import identify
from pdserve.common.registry.records import Member, NodeState
from pdserve.router.nodes.view import NodeView


def engine_version_of(member: Member) -> str:
    """Nodes with the same engine version continue the same tokens in the same way."""
    return f"{member.fingerprint.weights}/{member.fingerprint.config}"


def version_of(member: Member) -> str:
    """Nodes of one version give the same answer to the same request, if the router takes its templates from them."""
    return f"{engine_version_of(member)}/{member.tokenizer}/{member.prompt_files}"


def key_of(member: Member, name: str) -> str:
    """The `model_key` of a node under a router that follows its nodes."""
    return f"{version_of(member)} {name}"


def _name_in(model_key: str) -> str:
    return model_key.partition(" ")[2]  # A version has no space in it.


def model_id(member: Member) -> str:
    """A version's short name, for people."""
    return identify("model version", version_of(member))[:8]


def describe_model(member: Member) -> str:
    commit = f" at {member.revision[:7]}" if member.revision else ""
    return f"model {model_id(member)} ({member.model}{commit})"


def what_differs(one: Member, other: Member) -> str:
    parts = {
        "weights": one.fingerprint.weights != other.fingerprint.weights,
        "config": one.fingerprint.config != other.fingerprint.config,
        "tokenizer": one.tokenizer != other.tokenizer,
        "templates or settings": one.prompt_files != other.prompt_files,
    }
    return "other " + " and ".join(name for name, differs in parts.items() if differs)


def elect(views: Iterable[NodeView], version_of: Callable[[Member], str] = version_of) -> list[NodeView]:
    """Returns the nodes of the version that most nodes have. In a tie, the version that has run the longest wins."""
    by_version = defaultdict[str, list[NodeView]](list)
    for view in views:
        by_version[version_of(view.member)].append(view)

    def rank(version: str) -> tuple[int, float, str]:
        nodes = by_version[version]
        return -len(nodes), min(node.member.started_at for node in nodes), version

    return by_version[min(by_version, key=rank)] if by_version else []


def standby_reason(member: Member, winner: Member, name: str) -> str:
    return (
        f"it has {describe_model(member)}, with {what_differs(member, winner)} than {describe_model(winner)}, "
        f"which answers as {name!r}"
    )


def on_standby(views: Iterable[NodeView]) -> dict[str, str]:
    """Returns, by node id, why a ready node gets no new requests from a router that follows its nodes."""
    by_name = defaultdict[str, list[NodeView]](list)
    for view in views:
        if view.model_key and view.state is NodeState.READY:
            by_name[_name_in(view.model_key)].append(view)
    reasons = {}
    for name, ready in by_name.items():
        winner = elect(ready)[0].member
        for view in ready:
            if version_of(view.member) != version_of(winner):
                reasons[view.member.id] = standby_reason(view.member, winner, name)
    return reasons
