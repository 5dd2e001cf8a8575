"""What the server takes, and how each protocol says no. docs/serve.md states these."""

import enum

from stepring.otlp import nested

MAX_REQUEST_BYTES = 4 << 20  # after decompression
MAX_REQUEST_RECORDS = 100_000
MAX_REQUEST_STREAMS = 1024
MAX_RUNS = 1000
MAX_RUN_STREAMS = 20_000
MAX_OPEN_STREAMS = 4096  # any other is read again when it next sends
MAX_CONNECTIONS = 2048  # over HTTP
WORKERS = 8  # requests in memory at once, for each protocol
REMEMBERED_RECORDS = 4096  # of a sender that does not number them
RETRY_AFTER_S = 5


class Why(enum.Enum):
    """The HTTP status, and the number of the gRPC code."""

    MALFORMED = 400, 3
    DENIED = 401, 16
    NO_SUCH_PATH = 404, 12
    TOO_LARGE = 413, 8
    UNSUPPORTED = 415, 12
    FULL = 429, 8
    UNAVAILABLE = 503, 14


class RefusalError(Exception):
    def __init__(self, why: Why, message: str) -> None:
        super().__init__(message)
        self.http_status, self.grpc_code = why.value
        self.retry = why in (Why.FULL, Why.UNAVAILABLE)

    def encode(self) -> bytes:
        """As a google.rpc.Status, whose package the `otlp` extra does not bring."""
        status = bytes([8, self.grpc_code]) + nested(2, str(self).encode(errors="replace"))
        if not self.retry:
            return status
        kind = nested(1, b"type.googleapis.com/google.rpc.RetryInfo")
        return status + nested(3, kind + nested(2, nested(1, bytes([8, RETRY_AFTER_S]))))


def too_large(limit: str = f"{MAX_REQUEST_BYTES >> 20} MiB, uncompressed") -> RefusalError:
    return RefusalError(Why.TOO_LARGE, f"the request is too large: send at most {limit}")
