"""A process's connection to its flusher, from making the ring to the last delivery."""

import functools
import os
import select
import time
from _thread import get_native_id
from typing import TYPE_CHECKING

from stepring._ids import boot_id, clock_attributes, digest, namespace, new_stream_name
from stepring._version import VERSION
from stepring._warn import warn_once
from stepring.config import (
    Config,
    FlusherConfig,
    Identity,
    MetricsConfig,
    describe_endpoint,
    describe_job,
    metrics_config,
    object_store_trouble,
    require_room,
    ring_directories,
    sampling_config,
)
from stepring.recording import _writer
from stepring.recording.process import helper_command, start_up_began_ns

if TYPE_CHECKING:
    from stepring.flusher import InlineHost
    from stepring.recording._stdout import StdoutExporter

_MIB = 1 << 20
_SWEEP_TIMEOUT_S = 3.0
_ATTACH_TIMEOUT_S = 15.0
_LEAST_PATIENCE_S = 5.0
_CHILD_WAIT_S = 0.5
_WARNINGS_TIMEOUT_S = 5.0
_MAX_WARNINGS_BYTES = 16 << 10

_stack_trouble = functools.cache(_writer.stack_trouble)


def _pause(seconds: float) -> None:
    select.select([], [], [], seconds)  # time.sleep fails under some tools that fake the clock


def _lines(path: str) -> list[str] | None:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read(_MAX_WARNINGS_BYTES).splitlines()
    except OSError:
        return None


class Connection:
    """Opens `tracer`'s ring and sees that a flusher drains it. Raises OSError if it cannot."""

    def __init__(
        self,
        tracer: _writer.Tracer,
        config: Config,
        identity: Identity,
        forked: "Connection | None",
    ) -> None:
        self._tracer = tracer
        self._config = config
        self._identity = identity
        self._inline: InlineHost | None = None
        self._stdout: StdoutExporter | None = None
        self._has_exporter = bool(config.destinations)
        self.process = ""
        self._no_stacks = _stack_trouble() if config.options.stacks else None
        blind = not config.options.stacks or self._no_stacks is not None
        if config.options.on_hang == "abort" and blind and not identity.child:
            warn_once(
                "on_hang",
                'on_hang="abort" needs stacks to tell a hang from long work or a debugger, and'
                " none are taken here, so a hang will only be reported.",
            )
        if not identity.child and (trouble := object_store_trouble(identity.path)):
            warn_once("object store", trouble)

        opened = forked is not None and self._follow(forked)
        if not opened and (config.options.flusher == "inline" or not self._open_with_helper()):
            self._open_inline()
        self._relay_warnings(_WARNINGS_TIMEOUT_S)
        tracer._begin(start_up_began_ns(identity))
        if "stdout" in config.options.exporters:
            self._print_events()

    @property
    def exports(self) -> bool:
        """Whether this process's events are sent as they come."""
        first = self._identity.rank == 0 and not self._identity.child
        only_first = self._config.hyperpod_ranks == "first"
        return self._has_exporter and (first or not only_first)

    def _print_events(self) -> None:
        from stepring.recording._stdout import StdoutExporter

        self._stdout = StdoutExporter(self._identity.path, self.process)

    def _relay_warnings(self, timeout: float) -> None:
        """Warn if the flusher could not have its port, its directory, its rules or a device."""
        metrics = self._flusher.metrics
        if self._identity.child:
            return
        if metrics is None or not (metrics.port or metrics.textfile or metrics.rules):
            timeout = 0  # nothing can go wrong yet, so no file is on its way
        deadline = time.monotonic() + timeout
        while (problems := _lines(self._flusher.warnings_path)) is None:
            if time.monotonic() >= deadline:
                return
            _pause(0.005)
        for problem in problems:
            warn_once(problem, f"{problem} Training goes on.")

    def _follow(self, parent: "Connection") -> bool:
        """Join the parent's flusher without waiting: this happens inside a recording call."""
        self.helped: bool = parent.helped
        try:
            self._open_at(parent._flusher)
        except OSError:
            return False
        if not self.helped:
            self._host_unless_hosted()
        return True

    def _host_unless_hosted(self) -> None:
        # gRPC does not survive a fork, so a child that must host its own only keeps a journal.
        self._host(self._flusher._replace(destinations={}, metrics=None))
        self._has_exporter &= self._inline is None

    def _open_with_helper(self) -> bool:
        self.helped = True
        status = os.stat(self._identity.path)
        metrics = metrics_config(self._config, self._identity, shared=True)
        # All that must be the same for two processes to share a flusher.
        key = digest(
            VERSION, boot_id(), os.uname().nodename, os.geteuid(), namespace("time"),
            self._identity.path, status.st_dev, status.st_ino, self._config.destinations,
            metrics,
            # A helper signals only ranks that asked for it, and whose process ids are its own.
            self._config.options.on_hang == "abort" and namespace("pid"),
        )  # fmt: skip
        try:
            self._open_anywhere(key, metrics)
        except OSError:
            return False
        if self._await_flusher():
            return True
        self._tracer._close()
        warn_once(
            "helper",
            "no helper process could be started, so the flusher runs inside this one and cannot"
            ' report its crash. Set flusher="inline" to choose that without a warning.',
        )
        return False

    def _open_inline(self) -> None:
        self.helped = False
        if self._config.options.on_hang == "abort" and not self._identity.child:
            warn_once(
                "on_hang",
                'on_hang="abort" needs the helper process, and the flusher is inline, so a hang'
                " will only be reported.",
            )
        metrics = metrics_config(self._config, self._identity, shared=False)
        self._open_anywhere(os.urandom(8).hex(), metrics)
        self._host(self._flusher)
        self._await_flusher()

    def _host(self, flusher: FlusherConfig) -> None:
        from stepring.flusher import InlineHost

        self._inline = InlineHost.start(flusher)

    def _open_anywhere(self, shared: str, metrics: MetricsConfig | None) -> None:
        options = self._config.options
        failure: OSError | None = None
        for directory in ring_directories(options.shm_dir):
            key = digest(shared, directory)[:16]
            _writer.sweep(os.fsencode(directory), key, _SWEEP_TIMEOUT_S)
            try:
                self._open_at(
                    FlusherConfig(
                        directory=directory,
                        key=key,
                        run_path=self._identity.path,
                        destinations=self._config.destinations,
                        metrics=metrics,
                        sampling=sampling_config(options),
                        linger=options.shutdown_timeout,
                        aborts=options.on_hang == "abort",
                    )
                )
            except OSError as error:
                failure = failure or error
                continue
            if failure is not None and not self._identity.child:  # or every worker would warn
                warn_once(
                    "shared memory",
                    f"cannot put a ring of {options.ring_mb:g} MB in {options.shm_dir}"
                    f" ({os.strerror(failure.errno or 0)}), so it is in {directory}. Enlarge"
                    " shared memory (Docker: --shm-size), or set shm_dir or a smaller ring_mb.",
                )
            return
        raise failure or OSError("no directory for a ring")

    def _open_at(self, flusher: FlusherConfig) -> None:
        options, identity = self._config.options, self._identity
        # A rank may have dozens of loader workers.
        ring_bytes = _MIB if identity.child else int(options.ring_mb * _MIB)
        require_room(flusher.directory, ring_bytes)
        self._flusher: FlusherConfig = flusher
        self.process = new_stream_name(flusher.key)
        self._command = helper_command(flusher) if self.helped else None
        arguments, environment = self._command or ([], [])
        self._tracer._open(
            directory=os.fsencode(flusher.directory),
            key=flusher.key,
            stream=self.process,
            ring_bytes=ring_bytes,
            run_path=os.fsencode(identity.path),
            about=self._about(),
            max_journal_bytes=int(options.max_journal_mb * _MIB),
            rank=identity.rank,
            child=identity.child,
            wait=options.on_full == "wait",
            helper_arguments=arguments,
            helper_environment=environment,
            stacks=options.stacks and self._no_stacks is None,
        )

    def _about(self) -> dict[str, str]:
        about = {
            "service.name": "stepring",
            "host.name": os.uname().nodename,
            **self._config.resource,
            "service.instance.id": self.process,
            "process.pid": str(os.getpid()),
            "stepring.run": self._identity.run,
            "stepring.version": VERSION,
            **clock_attributes(),
            ".shm_dir": self._flusher.directory,
        }
        job = describe_job(os.environ)
        about |= {key: job[key] for key in job if not (key.startswith("slurm.") and key in about)}
        if (thread := get_native_id()) != os.getpid():  # the one whose wait for a CPU is sampled
            about["process.thread.id"] = str(thread)
        if self._identity.parent is not None:
            about["stepring.parent"] = self._identity.parent
        if self._no_stacks is not None:
            about["stepring.no_stacks"] = self._no_stacks
        if self._config.options.peak_flops is not None:
            about["stepring.peak_flops"] = repr(self._config.options.peak_flops)
        return about

    def _await_flusher(self) -> bool:
        deadline = time.monotonic() + _ATTACH_TIMEOUT_S
        while (status := self._tracer._status()) is not None and not status["attended"]:
            hopeless = self.helped and (self._command is None or status["helper_failures"] > 1)
            if hopeless or time.monotonic() > deadline:
                return False
            _pause(0.001)
        return True

    def become_rank(self, rank: int) -> None:
        self._identity = self._identity._replace(rank=rank, child=False)
        self._tracer._set_rank(rank)

    def flush(self, timeout: float | None, *, export: bool = True) -> bool:
        """Wait for all so far to be delivered; with no timeout, for as long as that advances."""
        status = self._tracer._status()
        if status is None:
            return False
        target, export = status["recorded"], export and self.exports
        patience = max(self._config.options.shutdown_timeout, _LEAST_PATIENCE_S)
        began = asked = advanced = time.monotonic()
        reached = (0, 0)
        self._tracer._request_flush()
        while (status := self._tracer._status()) is not None:
            now = time.monotonic()
            before = reached
            reached = (min(status["journalled"], target), min(status["exported"], target))
            if reached != before:
                advanced = now
            journalled = reached[0] >= target
            if journalled and self._stdout is not None:
                self._stdout.wake()
            if (
                journalled
                and (not export or reached[1] >= target)
                and (self._stdout is None or self._stdout.has_reached(target))
            ):
                return status["rejected"] == 0
            if now - advanced > patience if timeout is None else now - began >= timeout:
                break
            if not journalled and status["journal_error"] and now - began > 0.25:
                break
            if now - asked > 0.25:  # the flusher may have been replaced meanwhile
                asked = now
                self._tracer._request_flush()
            _pause(min(0.0002 + (now - began) / 10, 0.01))
        return False

    def close(self) -> bool:
        """Deliver what can be within `shutdown_timeout`, and warn of the rest. True if none."""
        timeout = self._config.options.shutdown_timeout
        deadline = time.monotonic() + timeout
        try:
            if not self.helped and self._inline is None:  # the parent may have closed since
                self._host_unless_hosted()
            # A parent often waits for its workers to exit, and a flusher that is not their own
            # exports without them.
            export = not self._identity.child or self._inline is not None
            delivered = self.flush(
                timeout if export else min(timeout, _CHILD_WAIT_S), export=export
            )
            self._tracer._report_journal_error()
            self._relay_warnings(0)
            if export:
                self._warn_of_undelivered()
            return delivered
        finally:
            if self._stdout is not None:
                self._stdout.stop()
            if self._inline is not None:
                self._inline.stop(deadline - time.monotonic())

    def _warn_of_undelivered(self) -> None:
        import shlex

        status = self._tracer._status()
        if status is None or status["journal_error"]:  # which has a warning of its own
            return
        path = shlex.quote(self._identity.path)
        if (unwritten := status["recorded"] - status["journalled"]) > 0:
            warn_once(
                f"undelivered {path}",
                f"{unwritten:,} events were still in shared memory at close. If no flusher gets to"
                f" them, this saves them, on this node: stepring report {path}",
            )
        if not self.exports:
            return
        destination = next(iter(self._config.destinations.values()))
        endpoint = (
            describe_endpoint(destination).removesuffix("/v1/logs").removesuffix("/v1/traces")
        )
        command = f"stepring export {path} --otlp {shlex.quote(endpoint)}"
        if (destination["protocol"] == "grpc") != endpoint.endswith(":4317"):
            command += f" --protocol {destination['protocol']}"
        why = f" ({status['export_error']})" if status["export_error"] else ""
        if (unsent := status["recorded"] - status["exported"]) > 0:
            warn_once(
                f"undelivered {path}",
                f"{unsent} events were unsent at close{why}. They are in the journal, and this"
                f" sends them: {command}",
            )
        elif status["rejected"]:
            warn_once(
                f"undelivered {path}",
                f"{status['rejected']} records were rejected{why}. This sends all that is in the"
                f" journal again: {command} --again",
            )
