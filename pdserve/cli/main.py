"""The entry point of `pdctl`. It imports next to nothing, so that Ctrl-C is quiet from the first moment."""

import sys

from pdserve.common.errors import UserError


def main() -> None:
    try:
        from pdserve.cli.app import make_app

        make_app(*sys.argv[1:2])(prog_name="pdctl")
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
