"""`to_logger`: real loggers get the figures, as their own readers show."""

import functools
import json
import os
import select
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stepring
from stepring.adapters import lightning as lightning_adapter
from stepring.adapters import transformers as transformers_adapter
from stepring.recording.loggers import _feed, _reporter
from support import lightning_job
from support.injection import ProgramError, survey
from support.processes import wait_until, warnings_in
from support.transformers_job import make_trainer

pytestmark = pytest.mark.filterwarnings("ignore")

NET = "stepring/net_goodput"


@pytest.fixture(autouse=True)
def _eager_and_patient(shm_dir, monkeypatch):
    monkeypatch.setattr(_feed, "INTERVAL_S", 0)
    monkeypatch.setenv("STEPRING_SHUTDOWN_TIMEOUT", "200")
    # With this module there, TensorBoard does not import TensorFlow.
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", sys)


@pytest.fixture
def mlflow(shm_dir, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    import mlflow

    mlflow.set_tracking_uri(Path("mlruns").absolute().as_uri())
    yield mlflow
    mlflow.end_run()
    mlflow.flush_async_logging()


def pace(callback):
    """After a batch: lets the next one find an answer that has all the batches so far."""
    feed = callback._fit.feed
    assert feed._recorder.flush()
    if feed._asked:
        assert select.select([feed._reporter._socket], [], [], 200)[0]


def reporters():
    return [
        each
        for each in psutil.process_iter(["ppid", "cmdline"])
        if each.info["ppid"] == os.getpid() and "cli._reporter" in str(each.info["cmdline"])
    ]


def from_tensorboard(prefix=""):
    (folder,) = {path.parent for path in Path().rglob("events.out.*")}
    events = EventAccumulator(str(folder), {"scalars": 0, "tensors": 0}).Reload()
    verdict = events.Tensors("stepring/verdict/text_summary")[-1].tensor_proto.string_val[0]
    points = [(each.step, each.value) for each in events.Scalars(prefix + NET)]
    return points, "\n".join(map(str.strip, verdict.decode().splitlines()))


def from_mlflow(mlflow, status):
    mlflow.flush_async_logging()
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    assert run.info.status == status
    assert {"stepring/goodput", "stepring/loss_s/startup"} <= set(run.data.metrics)
    points = [(each.step, each.value) for each in client.get_metric_history(run.info.run_id, NET)]
    return points, run.data.tags["stepring/verdict"]


def check_both(board, store, last_step):
    """Returns the verdict."""
    (points, verdict), (stored, tagged) = board, store
    steps = [step for step, _ in points]
    assert steps == sorted(steps) == sorted(step for step, _ in stored)
    assert steps[0] < steps[-1] == last_step
    assert sorted(v for _, v in points) == pytest.approx(sorted(v for _, v in stored))
    assert verdict == tagged
    assert "goodput" in verdict.lower()
    wait_until(lambda: not reporters())
    return verdict


class Paced(lightning_job.pl.Callback):
    def __init__(self, callback):
        self.callback = callback

    def on_train_batch_end(self, *_):
        pace(self.callback)


@pytest.mark.parametrize("fails", [False, True])
def test_lightnings_loggers_get_live_figures_and_the_verdict(fails, mlflow, capsys):
    callback = lightning_adapter.StepringCallback(to_logger=True)
    loggers = [TensorBoardLogger("board"), MLFlowLogger(tracking_uri=mlflow.get_tracking_uri())]
    trainer = lightning_job.trainer(
        callback, Paced(callback), logger=loggers, accumulate_grad_batches=2
    )
    model = lightning_job.Model(fail_at=(0, 10) if fails else None)
    if fails:
        with pytest.raises(RuntimeError, match="bad batch"):
            trainer.fit(model, lightning_job.loader(12))
    else:
        trainer.fit(model, lightning_job.loader(10))

    board = from_tensorboard()
    verdict = check_both(board, from_mlflow(mlflow, "FAILED" if fails else "FINISHED"), 5)
    assert ("RuntimeError: bad batch" in verdict) == fails
    if not fails:
        report = stepring.open_run(callback.path).report()
        assert board[0][-1][1] == pytest.approx(report["net_goodput"], rel=1e-5)
    assert warnings_in(capsys.readouterr().err) == []


def test_transformers_loggers_get_them_with_no_code(mlflow, monkeypatch, capsys):
    class Paced(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            pace(trainer.callback_handler.callbacks[-1])

    monkeypatch.setenv("STEPRING_TO_LOGGER", "true")
    trainer = make_trainer(Paced(), batches=8, report_to=["tensorboard", "mlflow"])
    with stepring.start(auto_instrument=True):
        trainer.train()
    check_both(from_tensorboard("train/"), from_mlflow(mlflow, "FINISHED"), 8)
    assert len(list(Path().rglob("events.out.*"))) == 1  # no writer was opened again
    printed = capsys.readouterr()
    assert "stepring/" not in f"{trainer.state.log_history}{printed.out}"
    assert warnings_in(printed.err) == []


def test_a_transformers_job_that_fails_logs_its_error():
    class Failing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 3:
                raise ValueError("bad step")

    callback = transformers_adapter.StepringCallback(to_logger=True)
    trainer = make_trainer(callback, Failing(), report_to=["tensorboard"])
    with pytest.raises(ValueError, match="bad step"):
        trainer.train()
    assert "ValueError: bad step" in from_tensorboard("train/")[1]
    trainer.callback_handler.on_train_end(trainer.args, trainer.state, trainer.control)


class Refusing(CSVLogger):
    def log_metrics(self, metrics, step=None):
        raise ConnectionError("no server")


def test_a_logger_that_raises_is_warned_of_once_and_the_others_go_on(capsys):
    callback, good = lightning_adapter.StepringCallback(to_logger=True), CSVLogger("good")
    trainer = lightning_job.trainer(callback, Paced(callback), logger=[Refusing("bad"), good])
    trainer.fit(lightning_job.Model(), lightning_job.loader(8))
    assert ["no server" in each for each in warnings_in(capsys.readouterr().err)] == [True]
    assert NET in Path(good.log_dir, "metrics.csv").read_text()
    assert stepring.open_run(callback.path).report()["metrics"]["training_batch_count"] == 8


@pytest.mark.parametrize(
    ("number", "warning"), [(signal.SIGSTOP, "shutdown_timeout"), (signal.SIGKILL, "no figures")]
)
def test_training_does_not_depend_on_the_process_that_reports(number, warning, capsys):
    callback = lightning_adapter.StepringCallback(to_logger=True)

    def spoil(trainer):
        (reporter,) = wait_until(reporters)
        reporter.send_signal(number)
        wait_until(lambda: reporter.status() in ("stopped", "zombie"))

    def hurry(trainer):
        recorder = callback._fit.feed._recorder
        assert recorder.flush()
        options = recorder._config.options._replace(shutdown_timeout=0.1)
        recorder._config = recorder._config._replace(options=options)

    steps = [lightning_job.At(0, spoil), *[lightning_job.At(7, hurry)] * (number == signal.SIGSTOP)]
    trainer = lightning_job.trainer(callback, *steps, logger=CSVLogger("logs"))
    trainer.fit(lightning_job.Model(), lightning_job.loader(8))
    assert trainer.global_step == 8
    assert [warning in each for each in warnings_in(capsys.readouterr().err)] == [True]
    wait_until(lambda: not reporters())


@pytest.fixture
def canned(monkeypatch):
    """A reporter that starts at once, and has its first answer ready before it is asked."""
    figures = {"numbers": {NET: 0.5}, "verdict": "Fine.", "cost_s": 0, "error": None}
    live, final = (json.dumps(figures | {"final": each}) for each in (False, True))
    script = """printf %s "$1" >&0
        while asked=$(dd bs=16k count=1) && [ "$asked" ]; do
            case $asked in ?true*) printf %s "$2" >&0;; *) printf %s "$1" >&0;; esac
        done"""
    command = ["sh", "-c", script, "sh", live, final], dict(os.environ)
    monkeypatch.setattr(_reporter, "python_command", lambda *_: command)


def await_answer(feed):
    if feed is not None and feed._reporter is not None:
        assert select.select([feed._reporter._socket], [], [], 200)[0]


def lightning_fit(recorded, *, failing=False):
    class Model(lightning_job.Model):
        def on_train_start(self):
            await_answer(callback._fit.feed)

        def on_train_epoch_end(self):
            if failing:
                raise ProgramError

    torch.manual_seed(0)
    model, callback = Model(), lightning_adapter.StepringCallback(to_logger=True)
    trainer = lightning_job.trainer(*[callback] * recorded, logger=CSVLogger("logs", version=0))

    def train():
        trainer.fit(model, lightning_job.loader(1))
        return model.layer.weight.tolist()

    return train


def test_no_line_of_the_relay_can_harm_training(canned):
    tried, problems = survey(
        lightning_fit, functools.partial(lightning_fit, failing=True), only="loggers"
    )
    assert not problems, "\n".join(problems)
    assert {"LoggerFeed.after_batch", "LoggerFeed.end", "Reporter.close", "_in_words"} <= set(tried)


def test_a_slow_logger_takes_a_small_share_of_training(canned, monkeypatch):
    now, calls = [0.0], []

    def log(numbers, step):
        calls.append(now[0])
        now[0] += 120

    monkeypatch.setattr(_feed, "INTERVAL_S", 10)
    monkeypatch.setattr(_feed, "monotonic", lambda: now[0])
    with stepring.start() as recorder:
        feed = _feed.LoggerFeed(recorder, [_feed.Logger("slow", log)], int)
        while now[0] < 200_000:
            now[0] += 500
            await_answer(feed)
            feed.after_batch()
        feed.end()
    assert 2 < len(calls) < 8


def test_a_subclass_of_a_transformers_logger_has_none_of_its_own_code_run(canned):
    seen = []

    class Own(transformers.integrations.TensorBoardCallback):
        def on_log(self, *args, logs, **kwargs):
            seen.extend(logs)

    make_trainer(transformers_adapter.StepringCallback(to_logger=True), Own(), batches=2).train()
    assert from_tensorboard("train/")[1] == "Fine."
    assert NET not in seen


def test_nothing_is_started_or_logged_unless_it_is_asked_for():
    seen, logger = [], CSVLogger("logs")
    look = lightning_job.At(1, lambda _: seen.append(reporters()))
    trainer = lightning_job.trainer(lightning_adapter.StepringCallback(), look, logger=logger)
    trainer.fit(lightning_job.Model(), lightning_job.loader(2))
    assert seen == [[]]
    assert not Path(logger.log_dir, "metrics.csv").exists()
