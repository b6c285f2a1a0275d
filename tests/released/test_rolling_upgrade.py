import subprocess

import pytest

from tests.released.installed import RELEASED_COMMIT, ROOT
from tests.released.rolling_upgrade import upgrade


@pytest.mark.slow
def test_a_rolling_upgrade_from_the_release_cuts_no_stream(tmp_path):
    if subprocess.run(["git", "cat-file", "-e", RELEASED_COMMIT], cwd=ROOT).returncode:
        pytest.skip(f"this clone lacks the commit {RELEASED_COMMIT}")
    upgrade(tmp_path)
