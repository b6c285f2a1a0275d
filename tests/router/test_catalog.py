"""A router that was given no model, and follows its nodes'."""

import asyncio
from types import SimpleNamespace

from pdcluster.errors import UserError
from pdcluster.settings import ModelSettings
from router import catalog
from tests.router.rig import running_rig


async def test_a_model_that_cannot_be_loaded_is_tried_once_for_all_of_its_nodes_until_it_can(monkeypatch):
    tries, model = [], SimpleNamespace(name="m")

    def load(member, settings):
        tries.append([view.detail for view in rig.fleet.views])
        if len(tries) == 1:
            raise UserError("the hub is down")
        return model

    monkeypatch.setattr(catalog, "_load", load)
    monkeypatch.setattr(catalog, "_RETRY_S", 0)
    async with running_rig() as rig:
        models = catalog.Catalog(rig.fleet)
        for _ in range(3):
            await rig.add()
        following = asyncio.create_task(models.follow_nodes(ModelSettings()))
        await rig.fleet.wait_until(lambda: models.choose("m"))
        following.cancel()
    assert tries == [[catalog.LOADING] * 3, ["the hub is down"] * 3] and models.choose("m") is model
