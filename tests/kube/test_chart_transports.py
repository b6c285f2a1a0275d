"""The places that list the transports by hand have all of them."""

import dataclasses
import json
import re

from kvtransfer.transports import known_protocols
from pdserve.common.settings import EngineSettings
from tests.kube.rendering import CHART


def test_the_chart_takes_every_protocol():
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert set(schema["properties"]["transferProtocols"]["items"]["enum"]) == set(known_protocols())


def test_the_help_names_every_protocol():
    (setting,) = [field for field in dataclasses.fields(EngineSettings) if field.name == "cache_transfer_protocol"]
    assert set(known_protocols()) <= set(re.findall(r"\w+", setting.metadata["help"]))
