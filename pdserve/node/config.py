"""All that a node is started with."""

from dataclasses import dataclass

from pdserve.common.hub.download import ModelFiles
from pdserve.common.settings import ClusterSettings, EngineSettings, ModelSettings, NodeSettings, Role


@dataclass(frozen=True)
class NodeConfig:
    role: Role
    model: ModelSettings
    engine: EngineSettings
    node: NodeSettings
    cluster: ClusterSettings
    files: ModelFiles | None = None  # once they have been found
    index: int = 0  # among the nodes of its `pdctl up` or pod
    weights: str = ""  # what identifies the weights that those nodes serve, once the first has started
