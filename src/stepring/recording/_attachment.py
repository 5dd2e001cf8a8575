"""An adapter's hold on the recorder: one opening for each fit, and the name of the fit's run."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from stepring._warn import warn_once
from stepring.config import (
    check_options,
    identify,
    multiprocessing_parent,
    new_run_name,
    read_options,
    read_parent,
    require_transport,
    resolve_settings,
)
from stepring.recording._exceptions import is_asynchronous
from stepring.recording._recorder import Recorder, current_recorder
from stepring.recording._start import start_for_framework

__all__ = ["Attachment", "export_token"]

_TOKEN_VARIABLE = "_STEPRING_TOKEN"


class _Token(NamedTuple):
    """What a process tells the ranks that it starts by running its own command again."""

    pid: int
    name: str
    fits: int  # that these ranks have begun together; each counts for itself


class Attachment:
    """Opens the recorder for a fit and lets go of it. Only the constructor raises.

    A copy, pickled or not, has the options and the path but no hold on the recorder.
    """

    def __init__(self, options: Mapping[str, object]) -> None:
        self._options = check_options(options)
        # The environment's mistakes too: once the fit has begun, they could only be warnings.
        require_transport(resolve_settings(self._options, os.environ).destinations)
        self._recorder: Recorder | None = None
        self._path: str | None = None
        self._maker = os.getpid()
        self._workers_name = new_run_name()
        export_token()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_recorder": None}

    @property
    def path(self) -> str | None:
        """The latest fit's run directory, even if workers of this process ran it."""
        if self._recorder is not None:
            return self._path
        return self._path_of_workers() or self._path

    @property
    def to_logger(self) -> bool:
        """Whether the fit that has the recorder is to send figures to its loggers."""
        given = self._recorder is not None and self._recorder._config.options.to_logger
        return bool(self._options.get("to_logger", given))

    def open(
        self,
        *,
        rank: int | None = None,
        ranks: int = 1,
        nodes: int = 1,
        started_ranks: bool = False,
        run: str | None = None,
        resource: Mapping[str, str] | None = None,
    ) -> Recorder | None:
        """The recorder for a fit that is beginning, or None if there is nothing to record to.

        `started_ranks` says that this process, itself a rank, has just started the others.
        `run` and `resource` are as for `start_for_framework`.
        """
        self.close()
        try:
            token = self._name_fit(rank or 0, ranks, started_ranks) if nodes == 1 else None
            recorder = self._start(rank, run=run, token=token, resource=resource)
        except Exception as error:
            if is_asynchronous(error):
                raise
            warn_once("start", f"nothing is recorded, and training goes on: {error}")
            return None
        if (
            recorder._connection is None and recorder._forked_from is None
        ):  # disabled, or it has warned
            recorder.close()
            return None
        self._recorder, self._path = recorder, recorder.path
        if os.getpid() == self._maker:
            self._workers_name = new_run_name()  # so that earlier workers' runs do not hide this
        return recorder

    def close(self, error: BaseException | None = None) -> None:
        """Let go, with the exception that ends the fit. A second call does nothing."""
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            recorder._release(error)

    def _start(self, rank: int | None, **known: Any) -> Recorder:
        # `to_logger` is the callback's own, so it need not agree with a recorder that is open.
        options = {name: value for name, value in self._options.items() if name != "to_logger"}
        try:
            return start_for_framework(options, rank=rank, **known)
        except ValueError as error:
            if current_recorder() is None:
                raise
            warn_once("options", f"the callback's options are ignored: {error}")
            return start_for_framework({}, rank=rank)

    def _name_fit(self, rank: int, ranks: int, started_ranks: bool) -> str | None:
        """A name that all ranks of this fit arrive at, and no other fit does."""
        token = export_token()
        if multiprocessing_parent() == self._maker:
            name = f"{self._workers_name}-{_worker_number() - rank}"
        elif ranks == 1:
            return new_run_name()
        elif started_ranks or token.fits > 0 or token.pid != os.getpid():
            name = token.name
        else:
            return None  # another launcher's ranks, which have not seen our token
        os.environ[_TOKEN_VARIABLE] = json.dumps(token._replace(fits=token.fits + 1))
        return name if token.fits == 0 else f"{name}.{token.fits + 1}"

    def _path_of_workers(self) -> str | None:
        """Workers get a copy of the adapter, so their launcher has to look for what they made."""
        try:
            options, sources = read_options(self._options, os.environ)
            prefix = f"{self._workers_name}-"
            names = os.listdir(options.dir)
            # The numbers in them are not padded, so a longer name is a later one.
            ours = sorted((len(name), name) for name in names if name.startswith(prefix))
            if not ours and self._path is not None:
                return None
            token = ours[-1][1] if ours else prefix
            path = identify(options, sources, read_parent(os.environ), 0, token).path
        except (OSError, ValueError):
            return None
        return path if os.path.isdir(path) else None


def export_token() -> _Token:
    """Put this process's token in the environment, unless it is a rank of the one that did."""
    # Any other child of that process has no LOCAL_RANK, or the 0 that it inherited.
    started_as_rank = os.environ.get("LOCAL_RANK", "0") != "0" and multiprocessing_parent() is None
    try:
        token = _Token(*json.loads(os.environ.get(_TOKEN_VARIABLE, "")))
        if token.pid == os.getpid() or (started_as_rank and token.pid == os.getppid()):
            return token
    except (ValueError, TypeError):
        pass
    token = _Token(os.getpid(), new_run_name(), 0)
    os.environ[_TOKEN_VARIABLE] = json.dumps(token)
    return token


def _worker_number() -> int:
    """Which child of its parent this is. Less the rank, it is the same for a whole launch."""
    return int(sys.modules["multiprocessing.process"].current_process()._identity[-1])
