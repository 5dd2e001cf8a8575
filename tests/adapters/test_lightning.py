"""Real Lightning fits in this process."""

import copy
import os
import pickle
import signal
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from torch.utils.data import DataLoader, IterableDataset

import stepring
from stepring.adapters.lightning import StepringCallback
from support.journal import events, spans
from support.lightning_job import At, Model, Rows, loader, pl, trainer
from support.processes import warnings_in

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

PHASES = ("DATA", "BATCH", "FORWARD", "BACKWARD", "OPTIMIZER")


def fit(data, *others, model=None, validation=None, resume=None, **options):
    callback = StepringCallback()
    trainer(*others, callback, **options).fit(model or Model(), data, validation, ckpt_path=resume)
    return callback.path


def steps(path, name, status="ok"):
    return [step for each, step, ending in spans(path) if (each, ending) == (name, status)]


def seconds(path, name):
    table = stepring.open_run(path).spans()
    return list(table["duration_ns"][table["name"] == name] / 1e9)


def named(path, name):
    return [event for event in events(path) if event["event"] == name]


def state(path):
    return stepring.open_run(path).report()["state"]


def not_ok(path):
    return [span for span in spans(path) if span[2] != "ok"]


def test_a_fit_is_recorded_as_nested_spans(capsys):
    path = fit(loader(2), validation=loader(3), max_epochs=2)

    def batch(step):
        return [(name, step) for name in PHASES]

    assert [span[:2] for span in spans(path)] == [
        *[("SANITY_CHECK", None), ("TRAINING", None)],
        *[("EPOCH", None), *batch(0), *batch(1), ("VALIDATION", 1)],
        *[("EPOCH", None), *batch(2), *batch(3), ("VALIDATION", 3)],
    ]
    assert [event["attributes"]["epoch"] for event in named(path, "EPOCH_START")] == [0, 1]
    assert (not_ok(path), state(path), warnings_in(capsys.readouterr().err)) == ([], "finished", [])


def test_a_subclass_keeps_the_hook_of_its_other_base():
    seen = []

    class Averaging(pl.Callback):
        def on_before_zero_grad(self, trainer, pl_module, optimizer):
            seen.append(optimizer)

    class Both(StepringCallback, Averaging):
        pass

    fitted = trainer(Both())
    fitted.fit(Model(), loader(2))
    assert seen == fitted.optimizers * 2


def test_accumulated_batches_are_distinct_steps():
    path = fit(loader(10), accumulate_grad_batches=4)
    assert steps(path, "BATCH") == steps(path, "BACKWARD") == list(range(10))
    assert steps(path, "OPTIMIZER") == [3, 7, 9]
    for name in ("DATA_START", "BATCH_START"):
        counts = [event["attributes"]["global_step"] for event in named(path, name)]
        assert counts == [step // 4 for step in range(10)]


class TwoOptimizers(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.turn(optimizer, batch)

    def turn(self, optimizer, batch):
        optimizer.zero_grad()
        self.manual_backward(self(batch))
        optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD([each], lr=0.1) for each in self.parameters()]


def test_two_manual_optimizers_share_a_step_and_leave_the_programs_spans_whole():
    class Timed(TwoOptimizers):
        def turn(self, optimizer, batch):
            with recorder.span("TURN"):
                time.sleep(0.005)
                super().turn(optimizer, batch)

    with stepring.start() as recorder:
        path = fit(loader(10), model=Timed())
    assert path == recorder.path
    assert steps(path, "BATCH") == list(range(10))
    for name in ("TURN", "FORWARD", "BACKWARD", "OPTIMIZER"):
        assert steps(path, name) == sorted([*range(10)] * 2)
    assert min(seconds(path, "FORWARD")) > 0.004
    assert named(path, "BATCH_START")[-1]["attributes"]["global_step"] == 18


def test_an_optimizer_that_repeats_the_step_repeats_its_phases():
    class Lbfgs(Model):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.01, max_iter=3)

    path = fit(loader(1), model=Lbfgs())
    assert [span[0] for span in spans(path)[4:]] == ["FORWARD", "BACKWARD", "OPTIMIZER"] * 3
    assert not_ok(path) == []


def test_only_the_loader_is_input_wait():
    def pause(*_):
        time.sleep(0.25)

    class Slow(pl.Callback):
        on_train_batch_start = on_train_batch_end = on_validation_batch_end = pause
        on_save_checkpoint = pause

    path = fit(
        loader(2, delay=0.03),
        Slow(),
        ModelCheckpoint(),
        validation=loader(1),
        val_check_interval=1,
        num_sanity_val_steps=0,
    )
    assert [0.029 < each < 0.25 for each in seconds(path, "DATA")] == [True, True]
    assert max(seconds(path, "FORWARD") + seconds(path, "OPTIMIZER")) < 0.25
    assert [each > 0.24 for each in seconds(path, "VALIDATION")] == [True, True]


def test_starting_a_loader_of_unknown_length_is_part_of_the_first_wait():
    class Stream(IterableDataset):
        def __iter__(self):
            time.sleep(0.1)
            yield from torch.ones(3, 2)

    path = fit(DataLoader(Stream()), max_epochs=2)
    assert steps(path, "DATA") == steps(path, "BATCH") == list(range(6))
    assert seconds(path, "DATA")[3] > 0.09


def test_a_step_that_fetches_for_itself_has_its_waits_inside():
    class Fetching(Model):
        def training_step(self, dataloader_iter):
            return self(next(dataloader_iter)[0] + next(dataloader_iter)[0])

    path = fit(loader(4), model=Fetching())
    assert (steps(path, "BATCH"), steps(path, "DATA"), not_ok(path)) == ([0, 1], [0, 0, 1, 1], [])


def test_hooks_that_lack_their_partner_leave_nothing_open():
    class Skipping(Model):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

        def training_step(self, batch, batch_idx):
            return None if batch_idx == 2 else self(batch)

    rows = [torch.ones(2), None, torch.ones(2), torch.ones(2), torch.ones(2)]
    path = fit(DataLoader(rows, batch_size=None), model=Skipping())
    assert (steps(path, "BATCH"), steps(path, "BACKWARD")) == ([0, 2], [0])
    assert not_ok(path) == [("BATCH", 3, "skipped")]


def test_the_tuners_trials_are_not_training():
    model = Model()
    model.lr = 0.1
    finder = LearningRateFinder(num_training_steps=5, update_attr=False)
    path = fit(loader(3), finder, model=model)
    assert [steps(path, name) for name in PHASES] == [[0, 1, 2]] * 5
    assert len(steps(path, "EPOCH")) == 1


def test_validate_test_and_predict_record_nothing():
    callback = StepringCallback()
    running = trainer(callback)
    for method in (running.validate, running.test, running.predict):
        method(Model(), loader(2))
    assert (callback.path, os.path.exists("stepring-runs")) == (None, False)


class Save(pl.Callback):
    def __init__(self, hook, index):
        def save(running, *arguments):
            if arguments[-1] == index:
                running.save_checkpoint("saved.ckpt")

        setattr(self, hook, save)


@pytest.mark.parametrize(
    ("hook", "index"), [("on_train_batch_end", 4), ("on_train_batch_start", 5)]
)
def test_a_resume_in_mid_epoch_carries_on_from_the_checkpoint(hook, index, monkeypatch):
    monkeypatch.setenv("STEPRING_RUN", "job")
    with pytest.raises(RuntimeError, match="bad batch"):
        fit(loader(20), Save(hook, index), model=Model(fail_at=(0, 8)))
    path = fit(loader(20), resume="saved.ckpt")
    assert Counter(steps(path, "BATCH")) == Counter([*range(8), *range(5, 20)])
    assert Counter(steps(path, "DATA")) == Counter([*range(9), *range(5, 20)])
    assert len(steps(path, "EPOCH")) == 1


class SlowDisk(TorchCheckpointIO):
    def __init__(self, full=False):
        self.full = full

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        time.sleep(0.5)
        if self.full:
            raise OSError("disk full")
        super().save_checkpoint(checkpoint, path)


def test_a_plain_checkpoint_blocks_until_it_is_saved():
    saver = ModelCheckpoint()
    path = fit(loader(2), saver, plugins=[SlowDisk()])
    (blocked,), (saved,) = seconds(path, "CHECKPOINT"), named(path, "CHECKPOINT_SAVED")
    assert blocked > 0.49
    assert (saved["step"], saved["attributes"]["path"]) == (1, saver.best_model_path)
    assert seconds(path, "CHECKPOINT_ASYNC") == []


def test_background_checkpoints_are_saved_only_when_written():
    saver = ModelCheckpoint(every_n_train_steps=1, save_top_k=-1)
    path = fit(loader(2), saver, plugins=[AsyncCheckpointIO(SlowDisk())])
    assert max(seconds(path, "CHECKPOINT")) < 0.4 < min(seconds(path, "CHECKPOINT_ASYNC"))
    assert steps(path, "CHECKPOINT_ASYNC") == [0, 1]
    began, saved = named(path, "CHECKPOINT_START")[0], named(path, "CHECKPOINT_SAVED")
    assert [event["step"] for event in saved] == [0, 1]
    assert saved[1]["time_ns"] - began["time_ns"] > 0.99e9


@pytest.mark.parametrize("name", ["CHECKPOINT", "CHECKPOINT_ASYNC"])
def test_a_failed_checkpoint_is_never_saved(name):
    disk, callback = SlowDisk(full=True), StepringCallback()
    plugin = disk if name == "CHECKPOINT" else AsyncCheckpointIO(disk)
    with pytest.raises(OSError, match="disk full"):
        trainer(callback, ModelCheckpoint(), plugins=[plugin]).fit(Model(), loader(2))
    assert steps(callback.path, name, "failed") == [1]
    assert (named(callback.path, "CHECKPOINT_SAVED"), state(callback.path)) == ([], "failed")


def test_an_exception_fails_what_is_open_and_the_next_fit_is_a_clean_run():
    callback = StepringCallback()
    with pytest.raises(RuntimeError, match="bad batch"):
        trainer(callback, OnExceptionCheckpoint(".")).fit(Model(fail_at=(0, 2)), loader(4))
    first = callback.path
    assert [span[0] for span in not_ok(first)] == ["TRAINING", "EPOCH", "BATCH", "FORWARD"]
    (detected,) = named(first, "EXCEPTION_DETECTED")
    assert (detected["step"], detected["attributes"]["exception.message"]) == (2, "bad batch")
    assert (len(named(first, "CHECKPOINT_SAVED")), state(first)) == (1, "failed")

    try:
        raise RuntimeError("being handled, as in a retry")
    except RuntimeError:
        trainer(callback).fit(Model(), loader(4))
    assert callback.path != first
    assert (not_ok(callback.path), state(callback.path)) == ([], "finished")


def test_a_loaders_exception_fails_the_wait():
    class Corrupt(Rows):
        def __getitem__(self, index):
            return super().__getitem__(index) / (1 / (1 - index))

    callback = StepringCallback()
    with pytest.raises(ZeroDivisionError):
        trainer(callback).fit(Model(), DataLoader(Corrupt(3)))
    assert steps(callback.path, "DATA", "failed") == [1]
    assert len(named(callback.path, "EXCEPTION_DETECTED")) == 1


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, None), (signal.SIGINT, 1)])
def test_a_signal_stops_the_run_with_lightnings_exit_code(number, code):
    callback, before = StepringCallback(), signal.signal(signal.SIGINT, signal.default_int_handler)
    stop = At(1, lambda _: signal.raise_signal(number))
    try:
        with pytest.raises(SystemExit) as stopped:
            trainer(callback, stop).fit(Model(), loader(5))
    finally:
        signal.signal(signal.SIGINT, before)
    assert stopped.value.code == code
    assert (steps(callback.path, "BATCH"), state(callback.path)) == ([0, 1], "stopped")


def test_sigusr1_under_slurm_still_saves_and_requeues(tmp_path, monkeypatch):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\necho "$@" > asked\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    warn = At(1, lambda _: signal.raise_signal(signal.SIGUSR1))
    path = fit(loader(3), warn, plugins=[SLURMEnvironment()])
    assert Path("asked").read_text() == "requeue 7\n"
    assert (Path(path).name, len(named(path, "CHECKPOINT_SAVED"))) == ("slurm-7", 1)


def test_copies_made_in_mid_fit_disturb_nothing_and_can_record_again():
    callback, copies, plugins = StepringCallback(), [], []

    def duplicate(running):
        copies.extend([pickle.loads(pickle.dumps(callback)), copy.deepcopy(callback)])
        plugins.append(pickle.loads(pickle.dumps(running.strategy.checkpoint_io)))

    trainer(callback, At(1, duplicate), plugins=[AsyncCheckpointIO()]).fit(Model(), loader(4))
    assert (steps(callback.path, "BATCH"), not_ok(callback.path)) == ([0, 1, 2, 3], [])
    assert plugins[0].save_checkpoint.__self__ is plugins[0]
    for each in copies:
        assert each.path == callback.path
        trainer(each).fit(Model(), loader(1))
        assert steps(each.path, "BATCH") == [0]


def test_weights_checkpoints_and_the_trainer_are_as_without_us():
    def train(*callbacks):
        torch.manual_seed(0)
        model, saver = Model(), ModelCheckpoint("saved", enable_version_counter=False)
        running = trainer(*callbacks, saver, max_epochs=2)
        running.fit(model, DataLoader(Rows(6), shuffle=True), loader(2))
        owners = (running, running.strategy, running.fit_loop.epoch_loop)
        saved = torch.load(saver.best_model_path, weights_only=True)
        return repr(saved), model.layer.weight.tolist(), [set(vars(each)) for each in owners]

    assert train(StepringCallback()) == train()


def test_two_callbacks_record_each_batch_once():
    first = StepringCallback()
    path = fit(loader(3), first)
    assert (first.path, steps(path, "BATCH"), not_ok(path)) == (path, [0, 1, 2], [])


def test_either_packages_trainer_takes_the_same_class():
    import pytorch_lightning

    class Other(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        configure_optimizers = Model.configure_optimizers

    callback = StepringCallback()
    pytorch_lightning.Trainer(callbacks=callback, max_epochs=1, logger=False).fit(
        Other(), loader(2)
    )
    assert [steps(callback.path, name) for name in PHASES] == [[0, 1]] * 5
    trainer(callbacks=callback).fit(Model(), loader(3))
    assert steps(callback.path, "BATCH") == [0, 1, 2]


def test_a_bad_option_raises_in_the_constructor(monkeypatch):
    with pytest.raises(ValueError, match="'drop' or 'wait'"):
        StepringCallback(on_full="block")
    monkeypatch.setenv("STEPRING_RING_MB", "lots")
    with pytest.raises(ValueError, match="STEPRING_RING_MB"):
        StepringCallback()


def test_options_that_conflict_with_the_open_recorder_only_warn(capsys):
    with stepring.start(run="mine") as recorder:
        trainer(StepringCallback(run="other")).fit(Model(), loader(2))
    assert steps(recorder.path, "BATCH") == [0, 1]
    assert len(warnings_in(capsys.readouterr().err)) == 1


@pytest.mark.parametrize(("device", "told"), [("cuda:3", "3"), ("cpu", None)])
def test_the_process_has_the_strategys_gpu(device, told):
    callback = StepringCallback()
    running = trainer(callback)
    running.strategy._root_device = torch.device(device)  # as devices=[2, 3] gives local rank 1
    callback.setup(running, None, "fit")
    callback.teardown(running, None, "fit")
    assert events(callback.path)[0]["resource"].get("stepring.device") == told


def test_a_disabled_callback_leaves_no_trace():
    callback = StepringCallback(disabled=True)
    trainer(callback).fit(Model(), loader(2))
    assert (callback.path, os.listdir()) == (None, [])


def test_a_lightning_that_cannot_be_hooked_gives_one_warning(monkeypatch, capsys):
    loop = type(trainer().fit_loop.epoch_loop)
    monkeypatch.delattr(loop, "_on_after_fetch")
    monkeypatch.setattr(loop, "on_run_start", lambda self, fetcher: None)
    for _ in range(2):
        path = fit(loader(2))
    assert (steps(path, "BATCH"), steps(path, "DATA"), not_ok(path)) == ([0, 1], [], [])
    (warning,) = warnings_in(capsys.readouterr().err)
    assert "_on_after_fetch" in warning
