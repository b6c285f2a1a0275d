"""Maps the path that a client sent to the path of a route, before any guard or limit goes by it."""

import re

from pdserve.common.errors import UserError

# These pages have relative links, which a trailing slash would break. So they are redirected instead.
PAGES_WITH_SLASH = ("/ui/", "/docs/")

_MODEL_NAME_PREFIX = "/v1/models/"
_ROOT_PATH = re.compile(r"(/[A-Za-z0-9_~-][A-Za-z0-9._~-]*)*")
_MAX_ROOT_PATH_CHARS = 256
# The first segments of the router's own routes.
_OWN_SEGMENTS = (
    "admin",
    "detokenize",
    "docs",
    "health",
    "live",
    "metrics",
    "openapi.json",
    "ping",
    "tokenize",
    "ui",
    "v1",
    "version",
)


def parse_root_path(setting: str | None) -> str:
    """Returns the prefix with a leading slash and no trailing one, or an empty string if there is none."""
    segments = (setting or "").strip("/")
    root_path = f"/{segments}" if segments else ""
    if len(root_path) > _MAX_ROOT_PATH_CHARS or not _ROOT_PATH.fullmatch(root_path):
        raise UserError(
            f"--root-path must be a path such as /llm, of at most {_MAX_ROOT_PATH_CHARS} letters, digits, "
            "'/', '.', '_', '~' and '-'"
        )
    first_segment = segments.partition("/")[0]
    if first_segment in _OWN_SEGMENTS:
        raise UserError(f"--root-path must not begin with /{first_segment}, as one of the router's own routes does")
    if root_path.endswith("/v1"):
        raise UserError("--root-path must not end in /v1, which the API's routes add themselves")
    return root_path


def route_path(path: str, root_path: str) -> str:
    """Removes `root_path` and trailing slashes. The prefix is optional, since probes and some proxies leave it out."""
    if root_path and path.startswith(f"{root_path}/"):
        path = path.removeprefix(root_path)
    # A model that is named after its folder may have a slash at the end of its name.
    names_a_model = path.startswith(_MODEL_NAME_PREFIX) and path != _MODEL_NAME_PREFIX
    if names_a_model or path in PAGES_WITH_SLASH:
        return path
    return path.rstrip("/") or "/"
