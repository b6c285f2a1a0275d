"""Which model a request is for, and which nodes serve it.

A router that was given a model has that one, and uses only nodes that have it too. Otherwise it follows the nodes, and
during a rollout it has the old model and the new side by side. Either way, one version of a model answers to a name at
a time, and each change of it is announced.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles, find_model
from pdserve.common.registry.records import PROTOCOL_VERSION, Member, NodeState
from pdserve.common.settings import ModelSettings
from pdserve.router.nodes.fleet import Fleet
from pdserve.router.nodes.versions import (
    describe_model,
    elect,
    engine_version_of,
    key_of,
    standby_reason,
    version_of,
    what_differs,
)
from pdserve.router.nodes.view import CONNECTING, NodeView
from pdserve.router.observability.events import EventKind
from pdserve.router.text.model import ServedModel

log = logging.getLogger(__name__)

_LOAD_RETRY_S = 5.0
LOADING = "the router is loading its tokenizer"
_CHOOSING = "the router is connecting to nodes that have another model under this name"


@dataclass(frozen=True)
class GivenModel:
    """The router's --model. It may lack the weights, so it knows its checkpoint by where that came from."""

    model: ServedModel
    source: str  # the hub name or the folder, as a node's record spells it
    commit: str  # empty for a folder
    commit_is_fixed: bool  # The commit came from --revision, and not from wherever the main branch stood.
    # These two are hashes, as in `Member`.
    config_file: str
    prompt_files: str

    @classmethod
    def of(cls, model: ServedModel, files: ModelFiles, settings: ModelSettings) -> "GivenModel":
        return cls(
            model=model,
            source=model.source if files.revision else str(files.folder),
            commit=files.revision,
            commit_is_fixed=bool(files.revision and settings.revision),
            config_file=files.config_hash(),
            prompt_files=files.prompt_files_hash(),
        )

    def is_source_of(self, member: Member) -> bool:
        if self.commit and self.commit == member.revision:
            return True
        return member.model == self.source and not self.commit_is_fixed

    def objection(self, member: Member) -> str:
        """Why the node must not answer as this model, or an empty string."""
        if member.tokenizer != self.model.tokenizer_hash:
            return f"the tokenizer of its model, {member.model}, is not the router's"
        if member.config_file != self.config_file:
            return f"the config.json of its model, {member.model}, is not the router's"
        if self.is_source_of(member):
            return ""
        if self.commit and member.revision:
            return f"it has {member.model} at {member.revision[:7]}, and the router {self.source} at {self.commit[:7]}"
        if member.served_model_name != self.model.name:  # Two checkpoints of one shape differ only in their weights.
            return (
                f"its model is {member.model}, and the router's is {self.source}; if one is a copy of the other, "
                f"give the node --served-model-name {self.model.name}"
            )
        return ""


class Catalog:
    def __init__(self, fleet: Fleet, served_model_name: str | None = None, aliases: Sequence[str] = ()) -> None:
        """Make the catalog after the dispatcher. It wraps `fleet.on_change`, so that its review comes first."""
        self._fleet = fleet
        self._served_model_name = served_model_name
        self._aliases = aliases
        self._given: GivenModel | None = None
        # By model key, the nodes' models that the router has loaded, and why it could not load the others.
        self._followed: dict[str, ServedModel] = {}
        self._failures: dict[str, str] = {}
        # By name, the ready nodes that take its new requests.
        self._serving: dict[str, list[NodeView]] = {}
        # By name, the last node that served it. The record outlasts the node, to be compared with its successor's.
        self._last_served_by: dict[str, Member] = {}
        # The ids of the ready nodes that have been announced as getting no new requests.
        self._on_standby: set[str] = set()
        # The names whose first nodes have all either answered or failed to.
        self._settled_names: set[str] = set()
        notify = fleet.on_change

        def on_change() -> None:
            self._review()
            notify()

        fleet.on_change = on_change

    def use(self, given: GivenModel) -> None:
        self._given = replace(given, model=_with_aliases(given.model, self._aliases))
        self._fleet.reconcile()

    def choose(self, name: str) -> ServedModel | None:
        """Returns the model of that name if it is being served, and else the model with the most ready nodes."""
        if self._given:
            return self._given.model
        nodes = self._serving.get(name)
        if nodes is None:
            with_alias = [views for views in self._serving.values() if views and name in self._aliases_of(views)]
            nodes = max(with_alias or self._serving.values(), key=len, default=[])
        return self._followed[nodes[0].model_key] if nodes else None

    def models(self) -> list[ServedModel]:
        """Returns every model that `choose` can give now."""
        if self._given:
            return [self._given.model]
        return [self._followed[views[0].model_key] for views in self._serving.values() if views]

    def _aliases_of(self, serving: list[NodeView]) -> tuple[str, ...]:
        return self._followed[serving[0].model_key].aliases

    async def follow_nodes(self, settings: ModelSettings, *, retry_s: float = _LOAD_RETRY_S) -> None:
        """Loads the tokenizer and templates of each model that a node brings, and drops those that no node has."""
        while True:
            await self._fleet.wait_until(self._members_with_unloaded_model)
            # Each source is tried once, since a hundred nodes may have the same model that the router cannot load.
            by_source = {(self._key(member), member.model): member for member in self._members_with_unloaded_model()}
            for member in by_source.values():
                await self._try_to_load(member, settings)
            served_keys = {self._key(view.member) for view in self._fleet.views}
            self._followed = {key: model for key, model in self._followed.items() if key in served_keys}
            missing_keys = served_keys - self._followed.keys()
            self._failures = {key: reason for key, reason in self._failures.items() if key in missing_keys}
            self._fleet.reconcile()
            if self._failures:
                await asyncio.sleep(retry_s)

    async def _try_to_load(self, member: Member, settings: ModelSettings) -> None:
        key = self._key(member)
        if key in self._followed:
            return
        try:
            model = await asyncio.to_thread(_load, member, self._name(member), settings)
        except UserError as error:
            if self._failures.get(key) != str(error):
                log.warning("cannot use the nodes of %s: %s", member.model, error)
            self._failures[key] = str(error)
        else:
            self._followed[key] = replace(model, key=key, source=member.model)

    def _name(self, member: Member) -> str:
        if self._given:
            return self._given.model.name
        return self._served_model_name or member.served_model_name

    def _version(self, member: Member) -> str:
        # A router with --model applies its own templates, so those of the nodes make no difference.
        return engine_version_of(member) if self._given else version_of(member)

    def _key(self, member: Member) -> str:
        return key_of(member, self._name(member))

    def _members_with_unloaded_model(self) -> list[Member]:
        """Only nodes that have answered count, because a record alone must not make the router fetch or read files."""
        members = (view.member for view in self._fleet.views if not view.unreachable)
        return [member for member in members if self._key(member) not in self._followed]

    def _review(self) -> None:
        """Works out each node's model key, whether it is compatible, and which nodes answer to each name."""
        by_name = defaultdict[str, list[NodeView]](list)
        for view in self._fleet.views:
            view.model_key = "" if self._given else self._key(view.member)
            view.incompatible = self._objection(view)
            if view.incompatible in ("", LOADING):
                by_name[self._name(view.member)].append(view)
        self._serving = {}
        standby: dict[NodeView, str] = {}
        for name, views in by_name.items():
            standby |= self._choose_version(name, views)
        if not self._given:
            self._update_aliases()
        for view, reason in standby.items():
            if view.member.id not in self._on_standby:
                self._warn(f"{view.name} gets no new requests: {reason}")
        self._on_standby = {view.member.id for view in standby}

    def _update_aliases(self) -> None:
        """The router's own names replace the nodes'. Without any, a model has every alias that its ready nodes have."""
        for views in filter(None, self._serving.values()):
            of_nodes = [alias for view in views for alias in view.member.served_model_aliases]
            aliases = self._aliases if self._served_model_name else of_nodes
            key = views[0].model_key
            self._followed[key] = _with_aliases(self._followed[key], aliases)

    def _objection(self, view: NodeView) -> str:
        member = view.member
        if member.fingerprint.protocol != PROTOCOL_VERSION:
            return f"it speaks protocol {member.fingerprint.protocol}, and the router {PROTOCOL_VERSION}"
        if self._given:
            return self._given.objection(member)
        if view.model_key in self._followed or view.unreachable:
            return ""
        return self._failures.get(view.model_key, LOADING)

    def _choose_version(self, name: str, views: list[NodeView]) -> dict[NodeView, str]:
        """Chooses the version that answers to `name`. Returns the ready nodes of other versions, each with why."""
        ready = [view for view in views if view.state is NodeState.READY]
        voters = ready
        if name not in self._settled_names:  # A new router must not go by whichever nodes answer first.
            joining = [view for view in views if _is_joining(view)]
            voters = ready + joining
            if ready and not joining:
                self._settled_names.add(name)
        if self._given:
            voters = [view for view in voters if self._given.is_source_of(view.member)] or voters
        elected = elect(voters, self._version)
        if not elected:
            return {}
        winner = elected[0].member
        serving = [view for view in elected if view.state is NodeState.READY]
        self._serving[name] = serving
        others = [view for view in ready if self._version(view.member) != self._version(winner)]
        standby = {}
        if serving:
            self._announce_change(name, serving[0].member)
            standby = {view: standby_reason(view.member, winner, name) for view in others}
        if self._given:  # All requests then have one model key, so only a node's state can keep them away from it.
            for view in others:
                view.incompatible = standby.get(view, _CHOOSING)
        return standby

    def _announce_change(self, name: str, member: Member) -> None:
        before = self._last_served_by.get(name)
        self._last_served_by[name] = member
        if before and self._version(before) == self._version(member):
            return
        if before:
            self._warn(
                f"{name!r} is now answered by {describe_model(member)}, with {what_differs(member, before)} than "
                f"{describe_model(before)}"
            )
        if self._given and self._given.prompt_files != member.prompt_files:
            self._warn(
                f"the router's chat templates or JSON settings, which apply, are not those of {describe_model(member)}"
            )

    def _warn(self, message: str) -> None:
        self._fleet.events.add(EventKind.NODE, message, warn=True)


def _with_aliases(model: ServedModel, names: Sequence[str]) -> ServedModel:
    aliases = tuple(name for name in dict.fromkeys(names) if name != model.name)
    return model if aliases == model.aliases else replace(model, aliases=aliases)


def _is_joining(view: NodeView) -> bool:
    if view.assignment.drained:
        return False
    return view.unreachable == CONNECTING or (view.incompatible == LOADING and view.report.state == NodeState.READY)


def _load(member: Member, name: str, settings: ModelSettings) -> ServedModel:
    try:
        files = find_model(member.model, member.revision or None, weights=False)
    except UserError as error:
        raise UserError(f"the router cannot load its tokenizer: {error}") from error
    model = ServedModel.load(files, name, settings)
    if model.tokenizer_hash != member.tokenizer:
        raise UserError(f"the tokenizer that the router finds at {member.model} is not the node's")
    if files.prompt_files_hash() != member.prompt_files:
        raise UserError(
            f"the chat templates or JSON settings that the router finds at {member.model} are not those that the node "
            "started with; put them back, or restart the node"
        )
    return model
