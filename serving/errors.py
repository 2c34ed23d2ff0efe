"""The error of a request that a server refuses."""

from estrata.errors import ServingError

_LONGEST_BYTES = 1024


class RequestError(ServingError):
    """A request that the server refuses. `code` is the name of a gRPC status."""

    def __init__(self, message: str, code: str = "INVALID_ARGUMENT") -> None:
        super().__init__(message)
        self.code = code

    @property
    def brief(self) -> str:
        """For a reply, since a message may quote any amount of the request."""
        start = str(self)[:_LONGEST_BYTES].encode(errors="replace")
        return start[:_LONGEST_BYTES].decode(errors="ignore")
