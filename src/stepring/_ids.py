"""Identifiers of this machine, its clock, its processes and their streams."""

import hashlib
import os
import time


def stream_prefix(key: str) -> str:
    """Begins the name of each stream of the flusher with this key, so its successor finds them."""
    return key[:8]


def new_stream_name(key: str) -> str:
    return stream_prefix(key) + os.urandom(6).hex()


def clock_attributes() -> dict[str, str]:
    """Streams with one clock can be compared even if the wall clock was stepped."""
    return {
        "stepring.clock": digest(boot_id(), namespace("time"))[:16],
        "stepring.clock_offset_ns": str(time.time_ns() - time.monotonic_ns()),
    }


def process_fingerprint(pid: int) -> str:
    """Tells a process from every other, though ids are reused and repeat across containers."""
    # /proc may be that of an outer PID namespace, where our own number is another process's.
    started = stat_field("self" if pid == os.getpid() else pid, 22)
    return digest(boot_id(), namespace("pid"), pid, started)[:10]


def stat_field(pid: int | str, number: int) -> str:
    fields = read_proc(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return fields[number - 3] if len(fields) > number - 3 else ""


def boot_id() -> str:
    return read_proc("/proc/sys/kernel/random/boot_id").strip()


def namespace(kind: str) -> str:
    try:
        return os.readlink(f"/proc/self/ns/{kind}")
    except OSError:
        return ""


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def read_proc(path: str) -> str:
    try:
        with open(path, encoding="latin-1") as file:
            return file.read()
    except OSError:
        return ""
