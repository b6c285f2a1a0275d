"""All that a router is started with."""

from dataclasses import dataclass

from pdcluster.hub import ModelFiles
from pdcluster.settings import ClusterSettings, ModelSettings, RouterSettings


@dataclass(frozen=True)
class RouterConfig:
    model: ModelSettings
    routing: RouterSettings
    cluster: ClusterSettings
    files: ModelFiles | None = None  # Without them, the router follows its nodes' model.
