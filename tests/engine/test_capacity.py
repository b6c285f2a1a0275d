"""Memory that cannot be had is refused in one line."""

import errno
from unittest.mock import Mock

import pytest

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.settings import EngineSettings
from pdserve.engine import __main__ as engine_process
from pdserve.engine import messages
from pdserve.engine.backends.capacity import GIB, fit_capacity
from pdserve.engine.distributed.rank_info import RankInfo
from pdserve.engine.models.config import read_config
from tests.reference.checkpoints import TINY
from tests.support.backends import CPU, open_backend


@pytest.mark.parametrize("where", [CPU, {"backend": "sim"}], ids=["paddle", "sim"])
def test_a_pool_that_is_larger_than_the_machine_is_refused(tiny_model, where):
    with pytest.raises(UserError, match=r"10,000,000,000,000 blocks takes .* smaller --num-gpu-blocks-override"):
        open_backend(tiny_model, where, num_gpu_blocks_override=10**13)


@pytest.mark.parametrize(("spare_gib", "lacking"), [(-2, "3.0"), (0.5, "0.5"), (0.999, "0.1")])
def test_the_memory_that_is_lacking_includes_the_smallest_pool(spare_gib, lacking):
    with pytest.raises(UserError, match=f"needs {lacking} GiB more"):
        fit_capacity(read_config(TINY["llama"]), EngineSettings(), GIB // 4, spare_gib * GIB, 512)


@pytest.mark.parametrize(
    ("error", "raised", "words"),
    [
        (MemoryError(), UserError, "ran out of memory while starting"),
        (OSError(errno.ENOMEM, "no room to map"), UserError, "ran out of memory while starting"),
        (OSError(errno.EIO, "something else"), OSError, "something else"),
    ],
)
def test_an_engine_that_runs_out_of_memory_as_it_starts_says_so(tiny_model, monkeypatch, error, raised, words):
    monkeypatch.setattr(engine_process, "load_backend", Mock(side_effect=error))
    launch = messages.Launch(
        "node", "info", ModelFiles(tiny_model, ""), EngineSettings(), "token", "", "", "socket", -1
    )
    with pytest.raises(raised, match=words):
        engine_process.run(launch, RankInfo())
