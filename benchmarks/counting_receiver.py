"""An OTLP gRPC receiver that only counts, in a process of its own."""

import json
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICES = {
    "logs": "opentelemetry.proto.collector.logs.v1.LogsService",
    "traces": "opentelemetry.proto.collector.trace.v1.TraceService",
    "metrics": "opentelemetry.proto.collector.metrics.v1.MetricsService",
}


class CountingReceiver:
    def __enter__(self):
        self._process = subprocess.Popen(
            [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.endpoint = f"http://127.0.0.1:{int(self._process.stdout.readline())}"
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def counts(self):
        """The items so far, by signal."""
        print(file=self._process.stdin, flush=True)
        return Counter(json.loads(self._process.stdout.readline()))


def _request_type():
    """Any signal's export request, down to its items, which are left as bytes."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="outline.proto")
    for message, name, number, kind in [
        ("Request", "resources", 1, {"type_name": "Resource"}),
        ("Resource", "scopes", 2, {"type_name": "Scope"}),
        ("Scope", "items", 2, {"type": field.TYPE_BYTES}),
    ]:
        fields = file.message_type.add(name=message).field
        fields.add(name=name, number=number, label=field.LABEL_REPEATED, **kind)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Request"))


def _serve():
    counts, lock = Counter(), threading.Lock()

    def export(signal, request, _):
        with lock:
            counts[signal] += sum(len(s.items) for r in request.resources for s in r.scopes)
        return b""

    server, parse = grpc.server(ThreadPoolExecutor(2)), _request_type().FromString
    for signal, service in SERVICES.items():
        methods = {"Export": grpc.unary_unary_rpc_method_handler(partial(export, signal), parse)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    for _ in sys.stdin:
        with lock:
            print(json.dumps(counts), flush=True)
    server.stop(0)


if __name__ == "__main__":
    _serve()
