"""Reads `--cache-transfer-protocol`."""

from kvtransfer.transports import known_protocols
from pdserve.common.errors import UserError
from pdserve.common.settings import EngineSettings


def allowed_protocols(settings: EngineSettings) -> list[str] | None:
    """None leaves the choice to kvtransfer."""
    if not (given := settings.cache_transfer_protocol):
        return None
    names = [name.strip() for name in given.split(",")]
    known = known_protocols()
    if unknown := [name for name in names if name not in known]:
        raise UserError(f"--cache-transfer-protocol takes some of {', '.join(known)}, not {unknown[0]!r}")
    return names
