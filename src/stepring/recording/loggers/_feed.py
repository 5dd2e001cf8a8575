"""Passes a run's figures to the loggers of its framework. Another process works them out."""

from collections.abc import Callable, Mapping, Sequence
from textwrap import indent
from time import monotonic
from typing import Any, NamedTuple

from stepring._warn import warn_once
from stepring._words import clause
from stepring.recording._exceptions import describe_exception, is_asynchronous
from stepring.recording._recorder import Recorder
from stepring.recording.loggers._reporter import Figures, Reporter

INTERVAL_S = 10.0

_REST_FOR_REPORTS = 50  # times what one took
_REST_FOR_LOGGERS = 500  # whose time is the training thread's
_NAME = "stepring/verdict"


class Logger(NamedTuple):
    """One of the job's. Its calls take the step last."""

    name: str
    numbers: Callable[[Mapping[str, float], int], object]
    text: Callable[[str, int], object] | None = None


def text_to_tensorboard(writer: Any, text: str, step: int) -> None:
    writer.add_text(_NAME, indent(text, "    "), step)  # as code, or it would be Markdown
    writer.flush()


def text_to_wandb(run: Any, text: str) -> None:
    run.summary[_NAME] = text


def text_to_mlflow(client: Any, run_id: str, text: str) -> None:
    client.set_tag(run_id, _NAME, text)


class LoggerFeed:
    """For the training thread, since loggers are not made for any other."""

    def __init__(
        self, recorder: Recorder, loggers: Sequence[Logger], step: Callable[[], int]
    ) -> None:
        self._recorder, self._loggers, self._step = recorder, loggers, step
        self._working = list(loggers)
        self._asked = self._logged = False
        self._due = monotonic() + INTERVAL_S
        self._reporter: Reporter | None = None
        if not loggers:
            warn_once("no logger", "to_logger is on, but the Trainer has no logger.")
        elif recorder._connection is not None:
            rules, stream = recorder._config.options.rules, recorder._connection.process
            try:
                self._reporter = Reporter(str(recorder.path), stream, rules)
            except OSError as error:
                self._give_up(error)

    def after_batch(self) -> None:
        if (began := monotonic()) < self._due or self._reporter is None:
            return
        try:
            if not self._asked:
                self._asked = True
                self._reporter.ask()
            figures = self._reporter.answer()
        except OSError as error:
            self._give_up(error)
            return
        if figures is not None:
            self._asked = False
            self._working = [each for each in self._working if self._log(each, figures)]
            logging_s = (monotonic() - began) * _REST_FOR_LOGGERS
            if not self._logged:  # a first call may have to open the logger
                self._logged, logging_s = True, min(logging_s, 60 * INTERVAL_S)
            reports_s = min(figures.cost_s * _REST_FOR_REPORTS, 60 * INTERVAL_S)
            self._due = monotonic() + max(INTERVAL_S, logging_s, reports_s)

    def end(self, error: BaseException | None = None) -> None:
        """Training is over: wait for the verdict, within `shutdown_timeout`, and log it, once."""
        reporter, self._reporter = self._reporter, None
        if reporter is None:
            return
        timeout = self._recorder._config.options.shutdown_timeout
        deadline = monotonic() + timeout
        try:
            if (connection := self._recorder._connection) is not None:
                connection.flush(timeout, export=False)
            reporter.ask(final=True, error=None if error is None else _in_words(error))
            while (figures := reporter.answer(deadline - monotonic())) and not figures.final:
                pass
        except OSError as failure:
            self._give_up(failure)
            return
        finally:
            reporter.close()
        if figures is None:
            warn_once(
                "verdict",
                f"the verdict took over shutdown_timeout ({timeout:g} s), so the logger lacks it."
                f" This gives it: stepring report {self._recorder.path}",
            )
            return
        for logger in self._loggers:  # one that failed before may be back
            self._log(logger, figures)

    def _log(self, logger: Logger, figures: Figures) -> bool:
        if figures.error is not None:
            warn_once("figures", f"the logger lacks some of stepring's figures: {figures.error}.")
        try:
            if figures.numbers:
                logger.numbers(dict(figures.numbers), self._step())
            if figures.verdict is not None and logger.text is not None:
                logger.text(figures.verdict, self._step())
        except Exception as error:
            if is_asynchronous(error):
                raise
            warn_once(
                f"logger {logger.name}",
                f"{logger.name} refused stepring's figures ({_in_words(error)}), and gets no"
                " more until the end. Training goes on.",
            )
            return False
        return True

    def _give_up(self, error: OSError) -> None:
        if is_asynchronous(error):
            raise error
        reporter, self._reporter = self._reporter, None
        if reporter is not None:
            reporter.close()
        warn_once("figures", f"the logger gets no figures ({clause(error)}). Training goes on.")


def _in_words(error: BaseException) -> str:
    said = clause(describe_exception(error)["exception.message"])[:300]
    return f"{type(error).__name__}: {said}".removesuffix(": ")
