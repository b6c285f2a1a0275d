"""Everything that a router is started with."""

from dataclasses import dataclass, replace

from pdserve.common.hub.download import ModelFiles
from pdserve.common.settings import ClusterSettings, ModelSettings, RouterSettings
from pdserve.router.text.templates.chat_template import given_template_source


@dataclass(frozen=True)
class RouterConfig:
    model: ModelSettings
    routing: RouterSettings
    cluster: ClusterSettings
    files: ModelFiles | None = None  # Without files, the router serves whichever model its nodes have.

    def __post_init__(self) -> None:
        # Workers are handed the template's text, so one that starts later does not read its file again.
        if self.model.chat_template:
            source = given_template_source(self.model.chat_template)
            object.__setattr__(self, "model", replace(self.model, chat_template=source))
