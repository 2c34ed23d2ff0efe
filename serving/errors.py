"""The error that a server sends back when it refuses (rejects) a request."""

from estrata.errors import ServingError

_MAX_MESSAGE_BYTES = 1024


class RequestError(ServingError):
    """A request that the server refuses. `code` is the name of a gRPC status."""

    def __init__(self, message: str, code: str = "INVALID_ARGUMENT") -> None:
        super().__init__(message)
        self.code = code

    @property
    def brief(self) -> str:
        """The message, cut to fit in a reply, since it may quote any amount of the request."""
        start = str(self)[:_MAX_MESSAGE_BYTES].encode(errors="replace")
        return start[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
