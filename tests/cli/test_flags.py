import re
import subprocess
import sys
from dataclasses import fields

import pytest
import typer
from typer.testing import CliRunner

from pdserve.cli.flags import with_settings
from pdserve.common.settings import EngineSettings, RouterSettings
from pdserve.engine.quantization.schemes import SCHEMES
from scripts.generate_settings_page import PAGE, render
from tests.support.cluster import pdctl


def parse(*arguments, **env):
    app, seen = typer.Typer(rich_markup_mode=None), []

    @app.command()
    @with_settings()
    def command(engine: EngineSettings, router: RouterSettings) -> None:
        seen.extend([engine, router])

    result = CliRunner().invoke(app, list(arguments), env=env)
    return seen or result.output


def test_flags_win_over_variables_and_variables_over_defaults():
    engine, router = parse("--port=1", "--no-enable-prefix-caching", PDCTL_PORT="2", PDCTL_BLOCK_SIZE="32")
    assert (router.port, engine.block_size, engine.enable_prefix_caching, engine.max_num_seqs) == (1, 32, False, 256)


@pytest.mark.parametrize(("value", "expected"), [("", False), ("0", False), ("false", False), ("1", True)])
def test_a_blank_or_zero_variable_is_not_true(value, expected):
    assert parse(PDCTL_ENFORCE_EAGER=value)[0].enforce_eager is expected


def test_a_variable_injected_by_kubernetes_is_named_and_not_guessed_at():
    assert "PDCTL_PORT" in parse(PDCTL_PORT="tcp://service:80")


def test_the_settings_page_is_current():
    assert PAGE.read_text() == render(), "run `make stubs`"


def test_the_help_of_quantization_lists_every_scheme():
    (setting,) = (field for field in fields(EngineSettings) if field.name == "quantization")
    assert set(SCHEMES) <= set(re.findall(r"\w+", setting.metadata["help"]))


@pytest.mark.parametrize(
    ("first_word", "unused"),
    [
        ("--help", {"grpc", "numpy", "fastapi", "paddle", "torch", "aiohttp"}),
        ("status", {"asyncio", "pdserve.cli.commands.launch"}),
    ],
)
def test_a_command_loads_only_what_it_uses(first_word, unused):
    code = f"import sys, pdserve.cli.app; pdserve.cli.app.make_app({first_word!r}); print(*sys.modules)"
    assert not unused & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_a_router_that_is_not_there_gets_one_line():
    assert pdctl("status", "--url=ftp://x").stderr.startswith("error: --url 'ftp://x' is not valid")
    assert pdctl("router", "--port=0").stderr == "error: --etcd is required; `pdctl up` runs a cluster without it\n"
