"""The part of a router that each of its processes has: the model's API, and the streams behind it."""

import asyncio
import gc

from pdserve.common.runtime.tasks import first_of
from pdserve.common.settings import DEFAULT_MODEL
from pdserve.router.accounts.accounts import Accounts
from pdserve.router.api.app import create_app
from pdserve.router.api.guards.cors import parse_origins
from pdserve.router.config import RouterConfig
from pdserve.router.fetching.fetcher import Fetcher
from pdserve.router.http.paths import parse_root_path
from pdserve.router.nodes.catalog import Catalog, GivenModel
from pdserve.router.nodes.fleet import Fleet
from pdserve.router.streams.dispatcher import Dispatcher
from pdserve.router.text.model import ServedModel


class ApiServer:
    def __init__(self, config: RouterConfig, fleet: Fleet, accounts: Accounts, nodes_expected: int = 1) -> None:
        self.dispatcher = Dispatcher(fleet, config.routing, nodes_expected)
        self.catalog = Catalog(fleet, config.model.served_model_name, config.model.served_model_aliases or ())
        self.app = create_app(
            self.dispatcher,
            self._wait_for_model,
            accounts=accounts,
            origins=parse_origins(config.routing.allowed_origins),
            request_memory_mib=config.routing.request_memory_mib,
            fetcher=Fetcher(config.routing.allowed_media_domains, config.routing.allowed_local_media_path),
            list_models=self.catalog.models,
        )
        if root_path := parse_root_path(config.routing.root_path):
            # The listener removes the prefix from each path, so only the OpenAPI document needs to know of it.
            self.app.servers = [{"url": root_path}]
        self._config = config
        self._fleet = fleet

    async def load_model(self) -> ServedModel | None:
        """Loads the model that the router was given, if any."""
        settings = self._config.model
        files = self._config.files
        if files is None:
            return None
        name = settings.served_model_name or settings.model or DEFAULT_MODEL
        model = await asyncio.to_thread(ServedModel.load, files, name, settings)
        self.catalog.use(GivenModel.of(model, files, settings))
        return model

    async def run(self) -> None:
        gc.freeze()  # A full collection over the libraries' objects would pause every stream.
        jobs = [self._fleet.run(), self.dispatcher.run()]
        if self._config.files is None:
            jobs.append(self.catalog.follow_nodes(self._config.model))
        await first_of(*jobs)

    async def _wait_for_model(self, name: str) -> ServedModel:
        while (model := self.catalog.choose(name)) is None:
            await self.dispatcher.wait_for(lambda: self.catalog.choose(name))
        return model
