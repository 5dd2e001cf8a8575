"""What the server takes, and how each protocol says no. docs/serve.md states these."""

import enum

from google.rpc import error_details_pb2, status_pb2

MAX_REQUEST_BYTES = 4 << 20  # after decompression
MAX_REQUEST_RECORDS = 100_000
MAX_REQUEST_STREAMS = 1024
MAX_RUNS = 1000
MAX_RUN_STREAMS = 20_000
MAX_KNOWN_STREAMS = 40_000  # any other is read again when it next sends
MAX_OPEN_STREAMS = 4096  # with more, each has its file open only while it is written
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
        """As a google.rpc.Status."""
        message = str(self).encode(errors="replace").decode()
        status = status_pb2.Status(code=self.grpc_code, message=message)
        if self.retry:
            delay = {"seconds": RETRY_AFTER_S}
            status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay=delay))
        return bytes(status.SerializeToString())


def too_large(limit: str = f"{MAX_REQUEST_BYTES >> 20} MiB, uncompressed") -> RefusalError:
    return RefusalError(Why.TOO_LARGE, f"the request is too large: send at most {limit}")
