"""Reads `--cache-transfer-protocol`."""

from kvtransfer.transports import known_protocols
from pdserve.common.errors import UserError
from pdserve.common.settings import EngineSettings


def allowed_protocols(settings: EngineSettings) -> list[str] | None:
    """Reads `--cache-transfer-protocol`. None leaves the choice to kvtransfer."""
    if not settings.cache_transfer_protocol:
        return None
    names = [name.strip() for name in settings.cache_transfer_protocol.split(",")]
    known = known_protocols()
    for name in names:
        if name not in known:
            raise UserError(f"--cache-transfer-protocol takes some of {', '.join(known)}, not {name!r}")
    return names
