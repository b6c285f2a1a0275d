"""All that a node is started with."""

from dataclasses import dataclass

from pdcluster.settings import ClusterSettings, EngineSettings, ModelSettings, NodeSettings, Role


@dataclass(frozen=True)
class NodeConfig:
    role: Role
    model: ModelSettings
    engine: EngineSettings
    node: NodeSettings
    cluster: ClusterSettings
    model_folder: str | None = None  # from `pdctl up`, which has found the files already
    model_revision: str = ""
