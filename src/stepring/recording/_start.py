"""Opens the process's recorder, or joins the one that is open."""

from collections.abc import Mapping

from stepring.config import check_options, configure
from stepring.recording import _recorder
from stepring.recording._recorder import Recorder
from stepring.recording.process import excuse_our_threads, watch_for_exec


def start_until_exit() -> Recorder:
    """Open a recorder for a program that does not know of it, and so will never close it."""
    with _recorder.lock:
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

    See `configure` for the arguments. With `keep`, a recorder opened under `stepring run` stays
    open until exit: the whole command is the run, and not one fit.
    """
    given = check_options(options)
    with _recorder.lock:
        if (recorder := _recorder.current) is not None and recorder._holders > 0:
            try:
                recorder._join(given, rank)
                return recorder
            except ValueError:
                if recorder._programs_holds:
                    raise
                recorder._release(None)  # the program never asked for it, so it gives way
        config = configure(given, rank=rank, run=run, token=token, resource=resource)
        recorder = Recorder(config)
        recorder._rank_settled |= rank is not None
        if not config.options.disabled:
            recorder._connect()
            watch_for_exec(_recorder.record_exec)
            excuse_our_threads()
        if keep and config.launched:
            recorder._holders, recorder._kept = 2, True
        _recorder.current = recorder
        return recorder


def make_way_for_hyperpod() -> bool:
    """Whether HyperPod's wire format can be had: not if the program holds a recorder without it."""
    recorder = _recorder.current
    if recorder is None or recorder._config.hyperpod_ranks is not None:
        return True
    if recorder._programs_holds:
        return False
    recorder._release(None)  # the program never asked for it, so it gives way
    return True
