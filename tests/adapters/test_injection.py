"""No line of an adapter's hooks can harm training. Keras's turn is in support/keras_job.py."""

import functools
import gc
import itertools

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch.utils.data import DataLoader

import support.ray_import  # noqa: F401

# isort: split
import ray.train

from stepring import _auto
from stepring.adapters import lightning as lightning_adapter
from stepring.adapters import ray as ray_adapter
from support import lightning_job
from support.injection import ProgramError, survey
from support.ray_worker import Worker, without_a_cluster

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = torch.arange(8.0).reshape(4, 2) / 8


def weights(model):
    return [each.detach().numpy().tobytes() for each in model.parameters()]


def refuse(*args, **kwargs):
    raise ProgramError


class Odd(torch.nn.Identity):
    """It makes a hook fail, so that the barrier's own lines run too."""

    def parameters(self):
        raise NotImplementedError


def plain_loop(recorded, *, loader=True, every=1, wrap=lambda model: model, failing=None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout())
    batches, call = DataLoader(ROWS) if loader else ROWS, wrap(model)

    _auto._hooks.loop._models.optimizers.clear()  # or the lines that run would depend on garbage

    def train():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(2):
            model.train()
            for number, batch in enumerate(batches, 1):
                call(batch).square().sum().backward()
                if number % every == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            with torch.no_grad():
                for batch in itertools.islice(batches, 2):
                    model.eval()(batch)
        torch.save(model.state_dict(), "model.pt")
        if failing == "hook":
            Odd()(ROWS)
        elif failing == "step":
            with pytest.raises(ProgramError):
                optimizer.step(refuse)
            loss = model.train()(ROWS).sum()
            loss.register_hook(refuse)
            loss.backward()
        return weights(model), weights(torch.nn.ParameterList(torch.load("model.pt").values()))

    return train


def test_plain_pytorch():
    tried, problems = survey(
        plain_loop,
        functools.partial(plain_loop, loader=False),
        functools.partial(plain_loop, every=2),
        functools.partial(plain_loop, every=2, loader=False),
        functools.partial(plain_loop, failing="hook"),
        functools.partial(plain_loop, failing="step"),
    )
    assert not problems, "\n".join(problems)
    hooks = ("Loop.add_optimizer", "Loop.start_pass", "Loop.before_save", "Inference._hold_call")
    assert {*hooks, "absorb", "StepMachine.recover"} <= set(tried)


def test_the_native_hooks_of_plain_pytorch():
    """They have no lines, so the fault is in each of their questions to PyTorch, in turn."""
    loop = _auto._hooks.loop

    def job(recorded):
        train, asked = plain_loop(recorded), itertools.count()
        # A tracer takes each for a line of its own.
        source = "\n".join(f"def ask_{n}(): return answer()" for n in range(40))
        names = {"answer": torch.is_grad_enabled}
        exec(compile(source, _auto.__file__, "exec"), names)
        loop._has_grad = lambda: names[f"ask_{next(asked)}"]()
        return train

    try:
        tried, problems = survey(job, only="ask_")
    finally:
        loop._has_grad = loop._autograd.is_on
    assert not problems, "\n".join(problems)
    assert len(tried) >= 24  # a fetch and a call for each batch


def test_a_compiled_module():
    job = functools.partial(plain_loop, wrap=functools.partial(torch.compile, backend="eager"))
    assert survey(job, only="call_compiled") == (["Loop.call_compiled"], [])


class Manual(lightning_job.Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self(batch))
        self.optimizers().step()


def lightning_fit(recorded, *, manual=False, extras=False, failing=False):
    torch.manual_seed(0)
    model = Manual() if manual else lightning_job.Model()
    callbacks = [lightning_adapter.StepringCallback()] if recorded else []
    if extras:
        callbacks.append(ModelCheckpoint("saved", enable_version_counter=False))
    if failing:
        callbacks.append(lightning_job.At(1, refuse))
    trainer = lightning_job.trainer(*callbacks, plugins=[AsyncCheckpointIO()] if extras else [])

    def train():
        trainer.fit(model, lightning_job.loader(3), lightning_job.loader(1) if extras else None)
        return weights(model)

    return train


def test_lightning():
    variants = ({}, {"extras": True}, {"manual": True}, {"failing": True})
    tried, problems = survey(*(functools.partial(lightning_fit, **each) for each in variants))
    assert not problems, "\n".join(problems)
    hooks = {name for name in vars(lightning_adapter.StepringCallback) if name.startswith("on_")}
    assert {*(f"StepringCallback.{name}" for name in hooks), "Writes.follow"} <= set(tried)


class Regression(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(torch.dropout(x, 0.5, True)).square().mean()}


@functools.cache
def training_arguments(extras):
    strategy = "epoch" if extras else "no"
    return transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=1,
        num_train_epochs=1,
        save_strategy=strategy,
        eval_strategy=strategy,
        save_only_model=True,
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )


def transformers_training(recorded, *, extras=False, failing=False):
    """The callback comes from auto-instrumentation."""
    torch.manual_seed(0)
    model, rows = Regression(2, 1), [{"x": row} for row in ROWS[:3]]
    trainer = transformers.Trainer(
        model, training_arguments(extras), train_dataset=rows, eval_dataset=rows[:1]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if failing:
        trainer.data_collator = refuse

    def train():
        trainer.train()
        return weights(model)

    return train


def test_transformers(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)  # or it is half of each training
    variants = ({}, {"extras": True}, {"failing": True})
    jobs = (functools.partial(transformers_training, **each) for each in variants)
    tried, problems = survey(*jobs)
    assert not problems, "\n".join(problems)
    hooks = ("_hook", "_next", "_training_step", "_evaluate", "_save", "_will_retry", "close")
    assert {*(f"TrainerFit.{name}" for name in hooks), "_add_to_transformers"} <= set(tried)


def test_ray(tmp_path, monkeypatch):
    without_a_cluster(monkeypatch)
    monkeypatch.setattr(Worker, "send", lambda self, callbacks: callbacks)  # pickling is no hook
    (tmp_path / "local").mkdir()
    checkpoint = ray.train.Checkpoint.from_directory(tmp_path / "local")

    def job(recorded, *, mode="SYNC", failing=False):
        callbacks = [ray_adapter.StepringCallback()] if recorded else []
        upload_mode = ray.train.CheckpointUploadMode[mode]

        def function():
            for number, carried in enumerate((None, checkpoint, None)):
                ray.train.report({"n": number}, carried, None, upload_mode, False)
            if failing:
                refuse()

        def train():
            worker = Worker(tmp_path, *callbacks)
            if (error := worker.train(function)) is not None:
                raise getattr(error, "_base_exc", error)
            return [(each.metrics, bool(each.checkpoint)) for each in worker.reports.queue]

        return train

    variants = ({}, {"mode": "ASYNC"}, {"failing": True})
    # Ray's shutdown closes the recorder, and an interrupted worker is never used again.
    tried, problems = survey(*(functools.partial(job, **each) for each in variants), goes_on=False)
    assert not problems, "\n".join(problems)
    assert {"StepringCallback.on_report", "Worker._save", "Worker._fail"} <= set(tried)
