"""`start()` and its variants, which open the process's recorder or join the one that is open."""

import os
from collections.abc import Mapping
from typing import Unpack

from stepring.recording import _current, _identity
from stepring.recording._destinations import require_transport
from stepring.recording._exec import watch_for_exec
from stepring.recording._exit import LAUNCHED_VARIABLE
from stepring.recording._fork_warning import excuse_our_threads
from stepring.recording._identity import Identity
from stepring.recording._options import GivenOptions, check_options, resolve_settings
from stepring.recording._recorder import Recorder


def start(**options: Unpack[GivenOptions]) -> Recorder:
    """Open this process's recorder, or join the one that is open.

    It returns once a flusher is attached. Close it, or use it in `with`; otherwise it is closed at
    exit. A bad or conflicting option raises ValueError. See docs/configuration.md.
    """
    recorder = start_for_framework(options, keep=False)
    if recorder._settings.options.auto_instrument:
        from stepring.adapters._auto import attach

        attach()
    return recorder


def start_until_exit() -> Recorder:
    """Open a recorder for a program that does not know of it, and so will never close it."""
    with _current.lock:
        recorder = start_for_framework({}, keep=False)
        recorder._kept = True
        return recorder


def start_for_framework(
    options: Mapping[str, object],
    *,
    rank: int | None = None,
    run: str | None = None,
    token: str | None = None,
    resource: Mapping[str, str] | None = None,
    keep: bool = True,
) -> Recorder:
    """`start()`, with what a framework knows. Only `rank` counts if a recorder is open.

    `run` is its own name for the job, which yields to the option alone; `token` is a name for want
    of any other. `resource` adds to the process's attributes. With `keep`, a recorder opened under
    `stepring run` stays open until exit: the whole command is the run, and not one fit.
    """
    given = check_options(options)
    with _current.lock:
        if (recorder := _current.recorder) is not None and recorder._holders > 0:
            try:
                recorder._join(given, rank)
                return recorder
            except ValueError:
                if recorder._programs_holds:
                    raise
                recorder._release(None)  # the program never asked for it, so it gives way
        settings = resolve_settings(given, os.environ)
        if run and settings.options.run is None:
            given["run"] = _identity.safe_run_name(run)
            settings = resolve_settings(given, os.environ)
        identity = _identity.identify(settings, rank, token)
        if identity.parent is not None:
            settings = resolve_settings(_identity.parent_options() | given, os.environ)
            resource = {**_identity.parent_resource(), **(resource or {})}
        require_transport(settings.destinations)
        recorder = Recorder(settings._replace(resource=resource or {}), identity)
        recorder._rank_settled |= rank is not None
        if not settings.options.disabled:
            recorder._connect()
            watch_for_exec(_current.current_recorder)
            excuse_our_threads()
        if keep and LAUNCHED_VARIABLE in os.environ:
            recorder._holders, recorder._kept = 2, True
        _current.recorder = recorder
        return recorder


def rejoin(path: str) -> Recorder:
    """A worker of the run records on. Anyone else, say loading a saved model, starts nothing."""
    if _current.recorder is not None:
        return _current.recorder
    if _identity.parent_path() == path:
        return start()
    settings = resolve_settings({"disabled": True}, {})
    return Recorder(settings, Identity(os.path.basename(path), path, 0, True, None))
