"""Child processes that cannot outlive the test that started them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

# A launcher asks for the signal, because `preexec_fn` is unsafe beside gRPC's threads.
_DIE_WITH_PARENT = """
import ctypes, os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background job would pass on that it is ignored.
PR_SET_PDEATHSIG, SIGKILL = 1, 9
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, SIGKILL)
if os.getppid() == int(sys.argv[1]):
    os.execvp(sys.argv[2], sys.argv[2:])
"""
# The signal comes when the parent *thread* ends, so children are started from one that lasts.
_parent_thread = ThreadPoolExecutor(max_workers=1)


def start_child(command, **options) -> subprocess.Popen:
    launcher = [sys.executable, "-IS", "-c", _DIE_WITH_PARENT, str(os.getpid())]
    return _parent_thread.submit(subprocess.Popen, [*launcher, *map(str, command)], **options).result()
