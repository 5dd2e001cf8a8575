"""The Transformers callback, on a real Trainer."""

import copy
import os
import pickle
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import lightning
import pytest
import torch
import transformers

import stepring
from stepring.adapters.lightning import StepringCallback as LightningCallback
from stepring.adapters.transformers import StepringCallback
from support import transformers_job
from support.journal import events, own_events, spans
from support.processes import run_stepring
from support.transformers_job import make_trainer, samples


def steps(path, name, status="ok"):
    return [span[1] for span in spans(path) if (span[0], span[2]) == (name, status)]


def not_ok(path):
    return [(name, status) for name, _, status in spans(path) if status != "ok"]


def named(path, name):
    return [event for event in own_events(path) if event["event"] == name]


def state(path):
    return stepring.open_run(path).report()["state"]


def warnings(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("stepring:")]


def on(hook, action):
    """A callback that calls `action(state)` from `hook`."""

    def call(args, state, control, **_):
        action(state)

    callback = transformers.TrainerCallback()
    setattr(callback, hook, call)
    return callback


def fail(*_, **__):
    raise ValueError("broken")


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("accumulation", [1, 4])
def test_the_events_are_those_of_lightning(accumulation):
    ours, theirs = StepringCallback(), LightningCallback()
    make_trainer(
        ours,
        batches=6,
        num_train_epochs=2,
        gradient_accumulation_steps=accumulation,
        eval_strategy="epoch",
    ).train()
    loader = torch.utils.data.DataLoader(torch.ones(6, 1))
    lightning.Trainer(
        callbacks=[theirs],
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=accumulation,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Regression(), loader, loader)

    def record(path):
        lines = [(e["event"], e.get("step"), e["attributes"]) for e in own_events(path)]
        lines = [line for line in lines if line[0] != "METRICS"]
        # Trainer fetches all the batches of an optimizer step first.
        return sorted(lines, key=lambda line: accumulation > 1 and line[0].startswith("DATA"))

    assert record(ours.path) == record(theirs.path)
    assert steps(ours.path, "BATCH") == steps(ours.path, "DATA") == list(range(12))
    assert state(ours.path) == "finished"


def test_weights_and_checkpoints_are_as_without_us_and_no_wrapper_stays():
    settings = {"gradient_accumulation_steps": 3, "save_strategy": "epoch", "num_train_epochs": 2}
    plain = make_trainer(output_dir="plain", **settings)
    plain.train()
    recorded = make_trainer(StepringCallback(), **settings)
    recorded.train()

    for ours, theirs in zip(recorded.model.parameters(), plain.model.parameters(), strict=True):
        assert torch.equal(ours, theirs)
    assert recorded.state.stateful_callbacks == plain.state.stateful_callbacks
    assert vars(recorded).keys() == vars(plain).keys()
    assert vars(recorded.accelerator).keys() == vars(plain.accelerator).keys()


@pytest.mark.parametrize("by_callback", [False, True])
def test_slow_evaluation_and_saves_are_neither_input_wait_nor_batch_time(by_callback):
    def dawdle(name):
        time.sleep(0.02)
        with stepring.start() as recorder:
            recorder.emit("DAWDLED", inside=name)

    class Slow(transformers.Trainer):
        def get_eval_dataloader(self, *args, **kwargs):
            dawdle("VALIDATION")
            return super().get_eval_dataloader(*args, **kwargs)

        def save_model(self, *args, **kwargs):
            dawdle("CHECKPOINT")
            super().save_model(*args, **kwargs)

    callback = StepringCallback()
    trainer = make_trainer(
        on("on_step_end", lambda _: by_callback and trainer.evaluate()),
        callback,
        kind=Slow,
        batches=6,
        gradient_accumulation_steps=2,
        eval_strategy="no" if by_callback else "steps",
        eval_steps=1,
        save_strategy="steps",
        save_steps=1,
    )
    trainer.eval_dataset = {"one": samples(1), "other": samples(1)}
    trainer.train()

    open_spans, seen = [], []
    for event in own_events(callback.path):
        if event["event"].endswith("_START"):
            open_spans.append(event["event"].removesuffix("_START"))
        elif event["event"].endswith("_END"):
            open_spans.pop()
        elif event["event"] == "DAWDLED":
            seen.append(event["attributes"]["inside"])
            assert open_spans == ["TRAINING", "EPOCH", seen[-1]]
    assert seen == ["VALIDATION", "VALIDATION", "CHECKPOINT"] * 3
    assert steps(callback.path, "VALIDATION") == steps(callback.path, "CHECKPOINT") == [1, 3, 5]
    assert steps(callback.path, "FORWARD") == list(range(6))
    saved = [event["attributes"]["path"] for event in named(callback.path, "CHECKPOINT_SAVED")]
    assert saved == [f"out/checkpoint-{number}" for number in (1, 2, 3)]
    assert all(map(os.path.isdir, saved))


def test_a_resume_carries_on_from_the_checkpoints_batch():
    # Five batches an epoch make optimizer steps of 2, 2 and 1.
    settings = {"batches": 5, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    first = StepringCallback(run="job")
    crash = on("on_step_end", lambda state: state.global_step == 6 and fail())
    with pytest.raises(ValueError, match="broken"):
        make_trainer(first, crash, save_strategy="steps", save_steps=1, **settings).train()

    for checkpoint, epoch, step in [(1, 0, 2), (3, 1, 5), (4, 1, 7)]:
        callback = StepringCallback()
        make_trainer(callback, **settings).train(f"out/checkpoint-{checkpoint}")
        assert steps(callback.path, "BATCH") == list(range(step, 10))
        assert named(callback.path, "EPOCH_START")[0]["attributes"]["epoch"] == epoch
        assert named(callback.path, "BATCH_START")[0]["attributes"]["global_step"] == checkpoint

    make_trainer(StepringCallback(run="job"), **settings).train("out/checkpoint-4")
    assert stepring.open_run(first.path).report()["attempts"] == 2
    assert steps(first.path, "BATCH") == [*range(10), 7, 8, 9]
    (fault,) = stepring.open_run(first.path).report()["faults"]
    assert (fault["lost_steps"], fault["lost_optimizer_steps"]) == (3, 2)
    shown = " ".join(run_stepring("report", first.path).stdout.split())
    assert "3 steps lost (2 optimizer steps)" in shown


def test_a_stream_that_runs_dry_is_waited_for_once_an_epoch():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(samples(3))

    callback = StepringCallback()
    make_trainer(callback, data=Stream(), max_steps=5).train()

    assert steps(callback.path, "BATCH") == steps(callback.path, "DATA") == list(range(5))
    assert not_ok(callback.path) == [("DATA", "skipped")]


@pytest.mark.parametrize(
    ("place", "failed"),
    [
        ("data_collator", "TRAINING EPOCH DATA"),
        ("compute_loss", "TRAINING EPOCH BATCH FORWARD"),
        ("_get_grad_norm", "TRAINING EPOCH BATCH OPTIMIZER"),
        ("evaluation_loop", "TRAINING VALIDATION"),
        ("save_model", "TRAINING EPOCH CHECKPOINT"),
        ("on_train_begin", "TRAINING"),
        ("on_epoch_begin", "TRAINING EPOCH"),
        ("on_train_end", ""),
    ],
)
def test_an_exception_fails_the_run_and_its_open_spans(place, failed):
    callback = StepringCallback()
    trainer = make_trainer(
        callback, batches=1, save_strategy="epoch", eval_on_start=place == "evaluation_loop"
    )
    if place.startswith("on_"):
        trainer.add_callback(on(place, fail))
    else:
        setattr(trainer, place, fail)
    with pytest.raises(ValueError, match="broken"):
        trainer.train()

    assert not_ok(callback.path) == [(name, "failed") for name in failed.split()]
    assert len(named(callback.path, "EXCEPTION_DETECTED")) == 1
    assert not named(callback.path, "CHECKPOINT_SAVED") or place == "on_train_end"
    assert state(callback.path) == "failed"


def test_training_again_after_an_interrupt_is_a_clean_run_of_its_own():
    def interrupt(_):
        raise KeyboardInterrupt

    callback, stopper = StepringCallback(), on("on_step_end", interrupt)
    trainer = make_trainer(callback, stopper)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    first = callback.path
    trainer.remove_callback(stopper)
    trainer.train()

    assert (state(first), state(callback.path)) == ("stopped", "finished")
    assert (steps(callback.path, "BATCH"), not_ok(callback.path)) == ([0, 1, 2, 3], [])


def test_a_retry_with_smaller_batches_is_no_fault():
    class Cramped(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            if len(inputs["input_ids"]) > 1:
                raise RuntimeError("CUDA out of memory.")
            return super().compute_loss(model, inputs, **kwargs)

    callback = StepringCallback()
    make_trainer(
        callback, kind=Cramped, per_device_train_batch_size=2, auto_find_batch_size=True
    ).train()

    report = stepring.open_run(callback.path).report()
    assert (report["state"], report["faults"]) == ("finished", [])
    assert steps(callback.path, "BATCH", "failed") == [0]
    assert steps(callback.path, "BATCH") == [0, 1, 2, 3]


def test_two_callbacks_and_their_copies_record_once_into_the_programs_recorder(capsys):
    first, second, copies = StepringCallback(), StepringCallback(), []
    copier = on(
        "on_step_end",
        lambda _: copies.extend([copy.deepcopy(first), pickle.loads(pickle.dumps(first))]),
    )
    trainer = make_trainer(first, copier)
    trainer.add_callback(second)
    with stepring.start() as recorder:
        trainer.train()
        trainer.evaluate()
        recorder.emit("AFTER")

    assert {each.path for each in (first, second, *copies)} == {recorder.path}
    assert steps(recorder.path, "BATCH") == steps(recorder.path, "OPTIMIZER") == [0, 1, 2, 3]
    assert [event["event"] for event in own_events(recorder.path)[-2:]] == ["TRAINING_END", "AFTER"]
    assert warnings(capsys) == []


def test_a_version_without_a_method_gives_one_warning_and_the_rest(monkeypatch, capsys):
    monkeypatch.delattr(transformers.Trainer, "_clip_grad_norm")
    callback = StepringCallback()
    for _ in range(2):
        make_trainer(callback, max_grad_norm=0).train()

    [warning] = warnings(capsys)
    assert "has no _clip_grad_norm" in warning
    assert steps(callback.path, "OPTIMIZER") == [0, 1, 2, 3]


class Older(transformers.Trainer):
    """Before version 5.3, an epoch was no method that could be wrapped."""

    @property
    def _run_epoch(self):
        if sys._getframe(1).f_globals["__name__"].startswith("stepring"):
            raise AttributeError("_run_epoch")
        return super()._run_epoch


@pytest.mark.parametrize("place", ["data_collator", "compute_loss", "save_model", "on_step_end"])
def test_before_version_5_3_a_crash_is_still_a_fault(place, capsys):
    callback = StepringCallback()
    trainer = make_trainer(callback, kind=Older, batches=1, save_strategy="epoch")
    if place.startswith("on_"):
        trainer.add_callback(on(place, fail))
    else:
        setattr(trainer, place, fail)
    with pytest.raises(ValueError, match="broken"):
        trainer.train()

    assert (state(callback.path), warnings(capsys)) == ("failed", [])


@pytest.mark.parametrize(("gpus", "told"), [(1, "3"), (4, None)])
def test_the_process_has_the_trainers_gpu_unless_it_uses_several(gpus, told):
    class Placed(transformers.Trainer):
        def train(self):
            device = torch.device("cuda:3")
            args = SimpleNamespace(process_index=0, world_size=1, device=device, n_gpu=gpus)
            callback.on_train_begin(args, self.state, None)
            callback.on_train_end(args, self.state, None)

    callback = StepringCallback()
    make_trainer(callback, kind=Placed).train()
    assert events(callback.path)[0]["resource"].get("stepring.device") == told


def test_a_caller_that_is_no_trainer_gives_one_warning(capsys):
    callback = StepringCallback()
    for hook in ("on_train_begin", "on_epoch_begin", "on_step_end", "on_train_end") * 2:
        getattr(callback, hook)(None, transformers.TrainerState(), None)

    [warning] = warnings(capsys)
    assert "not called by a transformers.Trainer" in warning
    assert callback.path is None


@pytest.mark.stress
def test_the_ranks_of_torchrun_find_one_run(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = "-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1"
    launch += f" --master-port={port}"
    subprocess.run([sys.executable, *launch.split(), transformers_job.__file__], check=True)

    [path] = [each for each in (tmp_path / "stepring-runs").iterdir() if each.is_dir()]
    assert (state(path), stepring.open_run(path).report()["ranks"]) == ("finished", [0, 1])
    assert sorted(steps(path, "BATCH")) == [0, 0, 1, 1]
    assert [event["rank"] for event in named(path, "CHECKPOINT_SAVED")] == [0]
    saves = named(path, "CHECKPOINT_START")
    assert [each["rank"] for each in saves if "stepring.minor" in each.get("attributes", {})] == [1]
