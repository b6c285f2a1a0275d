"""Why a URL gave no bytes."""


class FetchError(Exception):
    """The client gets the message, so it has no secret of the URL's, and nothing about the router's network."""


class TooLargeError(FetchError):
    def __init__(self, max_bytes: int) -> None:
        super().__init__(f"it is over the limit of {max_bytes} bytes")
