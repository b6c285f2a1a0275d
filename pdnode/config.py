"""All that a node is started with."""

from dataclasses import dataclass
from pathlib import Path

from pdcluster.hub import ModelFiles
from pdcluster.settings import ClusterSettings, EngineSettings, ModelSettings, NodeSettings, Role


@dataclass(frozen=True)
class NodeConfig:
    role: Role
    model: ModelSettings
    engine: EngineSettings
    node: NodeSettings
    cluster: ClusterSettings
    model_folder: str | None = None  # once the files have been found
    model_revision: str = ""
    index: int = 0  # among the nodes of its `pdctl up` or pod

    @property
    def files(self) -> ModelFiles | None:
        return ModelFiles(Path(self.model_folder), self.model_revision) if self.model_folder else None
