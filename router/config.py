"""All that a router is started with."""

from dataclasses import dataclass
from pathlib import Path

from pdcluster.hub import ModelFiles
from pdcluster.settings import ClusterSettings, ModelSettings, RouterSettings


@dataclass(frozen=True)
class RouterConfig:
    model: ModelSettings
    routing: RouterSettings
    cluster: ClusterSettings
    model_folder: str | None = None  # Without one, the router follows its nodes' model.
    model_revision: str = ""

    @property
    def files(self) -> ModelFiles | None:
        return ModelFiles(Path(self.model_folder), self.model_revision) if self.model_folder else None
