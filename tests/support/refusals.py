"""Runs pdctl for a command line that it is to refuse, without paying for the router's imports every time.

Each run is a process of its own, forked from a server that has only imported those modules.
"""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

_TIMEOUT_S = 200
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "pdserve.cli.commands.launch", "pdserve.cli.local.up"])


def refused_pdctl(*arguments, **env):
    """Returns the exit status and stderr, as `pdctl` in cluster.py does."""
    words = [str(argument) for argument in arguments]
    with tempfile.NamedTemporaryFile() as stderr:
        process = _context.Process(target=_run, args=(words, dict(os.environ) | env, stderr.name))
        process.start()
        try:
            process.join(_TIMEOUT_S)
            assert process.exitcode is not None, f"pdctl did not refuse {words}"
        finally:
            process.kill()
        return CompletedProcess(words, process.exitcode, stderr=Path(stderr.name).read_text())


def _run(words, env, stderr_path):
    from pdserve.cli.main import main

    os.environ.clear()
    os.environ.update(env)
    os.dup2(os.open(stderr_path, os.O_WRONLY | os.O_APPEND), sys.stderr.fileno())
    sys.argv = ["pdctl", *words]
    main()
