"""Runs `stepring serve`, as a process or in this one, and makes requests for it."""

import contextlib
import http.client
import os
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import urlsplit

from google.protobuf.internal.encoder import TagBytes, _VarintBytes
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from prometheus_client.parser import text_string_to_metric_families

from support.jobs import T0

PORTS = ("--grpc-port", "0", "--http-port", "0")


@contextlib.contextmanager
def serve_process(*arguments, env=None):
    command = [sys.executable, "-m", "stepring", "serve", "--dir", "served", *PORTS, *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | (env or {})
    ) as process:
        try:
            _, grpc, plain, _ = (process.stdout.readline().split()[-1] for _ in range(4))
            yield SimpleNamespace(grpc=grpc, http=plain, process=process)
        finally:
            process.kill()


def fetch(url, body=None, context=None, **headers):
    """The status, the headers and the body of the reply."""
    parts = urlsplit(url)
    if context is None:
        connection = http.client.HTTPConnection(parts.netloc)
    else:
        connection = http.client.HTTPSConnection(parts.netloc, context=context)
    headers = {key.replace("_", "-"): text for key, text in headers.items()}
    with contextlib.closing(connection):
        method = "GET" if body is None else "POST"
        connection.request(
            method, parts.path, body, {"Content-Type": "application/x-protobuf"} | headers
        )
        reply = connection.getresponse()
        return reply.status, reply.headers, reply.read()


def scrape(url, job):
    """The job's series that have no other label."""
    families = text_string_to_metric_families(fetch(f"{url}/metrics")[2].decode())
    samples = (sample for family in families for sample in family.samples)
    return {each.name: each.value for each in samples if each.labels == {"job_name": job}}


def hyperpod_request(*events, job="job", life="a" * 32, resource=None):
    """Each event is (seconds, name, attributes)."""
    request = logs.ExportLogsServiceRequest()
    resource_logs = request.resource_logs.add()
    _put(resource_logs.resource.attributes, resource or {})
    records = resource_logs.scope_logs.add().log_records
    for at, name, attributes in events:
        record = records.add(time_unix_nano=T0 + round(at * 1e9), body={"string_value": name})
        _put(record.attributes, {"job_name": job, "trace_id": life} | attributes)
    return request.SerializeToString()


def nested(field, content):
    """A length-delimited field around any bytes."""
    return TagBytes(field, 2) + _VarintBytes(len(content)) + content


def _put(pairs, values):
    kinds = {str: "string_value", int: "int_value", bool: "bool_value", bytes: "bytes_value"}
    for key, value in values.items():
        pairs.add(key=key, value={kinds[type(value)]: value})
