"""The life of one container: started, probed, restarted and stopped."""

import signal
import time
from datetime import UTC, datetime

from tests.kube.kubelet.probes import Probe
from tests.kube.kubelet.runtime import send_signal

_RESTART_DELAY_S = 1


def timestamp():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Container:
    """`launch()` starts its process, and `launch(command)` a probe's. Nothing happens between calls of `step`."""

    def __init__(self, spec, address, grace_s, launch):
        self._spec, self._address, self._grace_s, self._launch = spec, address, grace_s, launch
        self._process = None
        self._start_at = 0.0
        self._term_at = self._kill_at = None
        self._state, self._last_state = {"waiting": {"reason": "ContainerCreating"}}, {}
        self._restarts = 0
        self._started = self._ready = False
        self.exit_code = None

    @property
    def is_running(self):
        return self._process is not None

    def status(self):
        return {
            "name": self._spec["name"],
            "image": self._spec["image"],
            "imageID": "",
            "state": self._state,
            "lastState": self._last_state,
            "restartCount": self._restarts,
            "started": self._started,
            "ready": self._ready,
        }

    def step(self, may_start):
        if not self._process:
            if may_start and time.monotonic() >= self._start_at:
                self._start()
        elif self._process.poll() is not None:
            self._note_exit()
        else:
            self._signal_if_due()
            self._probe()

    def stop(self, grace_s):
        """The hook's time counts against the grace period."""
        if not self._process:
            return
        now = time.monotonic()
        if self._kill_at is None:
            hook = self._spec.get("lifecycle", {}).get("preStop")
            self._term_at, self._kill_at = now + (_sleep_s(hook) if hook else 0), now + grace_s
        self._kill_at = min(self._kill_at, now + grace_s)

    def _start(self):
        self._process = self._launch()
        if self.exit_code is not None:
            self._restarts += 1
            self._last_state = self._state
        self._state = {"running": {"startedAt": timestamp()}}
        self._startup, self._readiness, self._liveness = (
            Probe(self._spec.get(f"{kind}Probe"), self._spec, self._address, self._launch)
            for kind in ("startup", "readiness", "liveness")
        )

    def _note_exit(self):
        code = self._process.returncode
        self.exit_code = code if code >= 0 else 128 - code
        self._state = {"terminated": {"exitCode": self.exit_code, "reason": "Error" if code else "Completed"}}
        self._process = self._term_at = self._kill_at = None
        self._started = self._ready = False
        self._start_at = time.monotonic() + _RESTART_DELAY_S

    def _signal_if_due(self):
        now = time.monotonic()
        if self._kill_at is not None and now >= self._kill_at:
            send_signal(self._process, signal.SIGKILL)
        elif self._term_at is not None and now >= self._term_at:
            send_signal(self._process, signal.SIGTERM)
            self._term_at = None

    def _probe(self):
        if not self._started:
            self._startup.poll()
            self._started = self._startup.has_passed
        if self._started:
            self._readiness.poll()
            self._liveness.poll()
            self._ready = self._readiness.has_passed and not self._readiness.has_failed
        if self._startup.has_failed or self._liveness.has_failed:
            self.stop(self._grace_s)


def _sleep_s(hook):
    if "sleep" in hook:
        return hook["sleep"]["seconds"]
    program, seconds = hook["exec"]["command"]
    assert program == "sleep", f"the only hook that can be run is a sleep, not {hook}"
    return float(seconds)
