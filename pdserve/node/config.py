"""The config that a node is started with."""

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
    files: ModelFiles | None = None  # Set once the model's files have been found.
    index: int = 0  # Its index among the nodes of its `pdctl up` or its pod.
    weights: str = ""  # The hash of the weights that those nodes serve, once the first has started.
