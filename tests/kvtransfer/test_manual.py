"""The manual page tells the truth."""

import re
import subprocess
import sys

from tests.kvtransfer.rig import ROOT


def test_the_example_prints_what_its_comment_says():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference/kvtransfer.md").read_text(), re.DOTALL)
    printed = subprocess.check_output([sys.executable, "-c", example], cwd=ROOT, text=True, timeout=60)
    assert printed == example.rpartition("# ")[2]
