"""The entry point of `pdctl`. It imports the rest inside `try`, so that an early Ctrl-C prints no traceback."""

import io
import sys

from pdserve.common.errors import UserError


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Answers, names and descriptions can have characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from pdserve.cli.app import make_app

        app = make_app(sys.argv[1] if len(sys.argv) > 1 else None)
        app(prog_name="pdctl")
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
