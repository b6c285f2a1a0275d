"""Which model a request is for, and which nodes serve it.

A router that was given a model has that one, and uses any node with its tokenizer. Otherwise it follows the nodes,
and during a rollout it has the old model and the new side by side.
"""

import asyncio
import logging
from collections import Counter
from dataclasses import replace

from pdcluster.errors import UserError
from pdcluster.hub import find_model
from pdcluster.registry.records import PROTOCOL_VERSION, Member
from pdcluster.settings import ModelSettings
from router.fleet import Fleet
from router.text.model import ServedModel
from router.view import NodeView

log = logging.getLogger(__name__)

_RETRY_S = 5.0
LOADING = "the router is loading its tokenizer"


class Catalog:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._given: ServedModel | None = None
        self._followed: dict[str, ServedModel] = {}
        self._failures: dict[str, str] = {}
        fleet.judge = self._judge

    def use(self, model: ServedModel) -> None:
        self._given = model
        self._fleet.reconcile()

    def choose(self, name: str) -> ServedModel | None:
        """The one of that name if it is being served, else the one with the most ready nodes."""
        if self._given:
            return self._given
        ready = Counter(view.model_key for view in self._fleet.ready)
        best = max(ready, key=lambda key: (self._followed[key].name == name, ready[key]), default=None)
        return None if best is None else self._followed[best]

    async def follow_nodes(self, settings: ModelSettings) -> None:
        while True:
            await self._fleet.wait_until(self._unknown)
            # One try for each place: a hundred nodes may have the same model, which the router cannot load.
            for member in {(_key(each), each.model): each for each in self._unknown()}.values():
                if (key := _key(member)) not in self._followed:
                    try:
                        self._followed[key] = await asyncio.to_thread(_load, member, settings)
                    except UserError as error:
                        if self._failures.get(key) != str(error):
                            log.warning("cannot use the nodes of %s: %s", member.model, error)
                        self._failures[key] = str(error)
            served = {_key(view.member) for view in self._fleet.views}
            self._followed = {key: model for key, model in self._followed.items() if key in served}
            self._failures = {key: why for key, why in self._failures.items() if key in served - self._followed.keys()}
            self._fleet.reconcile()
            if self._failures:
                await asyncio.sleep(_RETRY_S)

    def _unknown(self) -> list[Member]:
        return [view.member for view in self._fleet.views if _key(view.member) not in self._followed]

    def _judge(self, view: NodeView) -> None:
        member, key = view.member, _key(view.member)
        view.model_key, view.incompatible = "" if self._given else key, ""
        if member.fingerprint.protocol != PROTOCOL_VERSION:
            view.incompatible = f"it speaks protocol {member.fingerprint.protocol}, and the router {PROTOCOL_VERSION}"
        elif self._given:
            if member.tokenizer != self._given.tokenizer_hash:
                view.incompatible = f"the tokenizer of its model, {member.model}, is not the router's"
        elif key not in self._followed:
            view.incompatible = self._failures.get(key, LOADING)


def _key(member: Member) -> str:
    return " ".join([member.tokenizer, member.fingerprint.config, member.revision, member.served_model_name])


def _load(member: Member, settings: ModelSettings) -> ServedModel:
    try:
        files = find_model(member.model, member.revision or None, weights=False)
    except UserError as error:
        raise UserError(f"the router cannot load its tokenizer: {error}") from error
    model = ServedModel.load(files, settings.served_model_name or member.served_model_name, settings)
    if model.tokenizer_hash != member.tokenizer:
        raise UserError(f"the tokenizer that the router finds at {member.model} is not the node's")
    return replace(model, key=_key(member), source=member.model)
