"""Frameworks get their adapter from Lightning's entry point, or from `stepring run`."""

import functools
import os
import re
import sys
from collections import Counter
from pathlib import Path

import pytest

import stepring
from stepring.adapters.lightning import StepringCallback
from support import lightning_job as job
from support.journal import spans
from support.processes import run_script, warnings_in

RUN = (sys.executable, "-m", "stepring", "run", "--")


def batches(path=None):
    return Counter(span[0] for span in spans(path))["BATCH"]


def test_the_entry_point_is_inert_unless_asked():
    assert not any(isinstance(each, StepringCallback) for each in job.trainer().callbacks)


@pytest.mark.parametrize("prefix", ["STEPRING", "HYPERPOD_OBSERVABILITY"])
def test_either_variable_attaches_the_callback(monkeypatch, prefix):
    monkeypatch.setenv(f"{prefix}_AUTO_INSTRUMENT", "true")
    job.trainer().fit(job.Model(), job.loader(3))
    assert batches() == 3


def test_an_explicit_callback_records_alone_with_its_options(monkeypatch):
    monkeypatch.setenv("STEPRING_AUTO_INSTRUMENT", "true")
    trainer = job.trainer()
    trainer.callbacks.append(StepringCallback(run="mine"))
    trainer.fit(job.Model(), job.loader(3))
    assert (os.listdir("stepring-runs"), batches()) == (["mine"], 3)


def test_a_malformed_settings_file_is_one_warning(monkeypatch, capsys):
    Path("config.json").write_text("{")
    monkeypatch.setenv("STEPRING_CONFIG", "config.json")
    monkeypatch.setenv("STEPRING_AUTO_INSTRUMENT", "true")
    for _ in range(2):
        job.trainer().fit(job.Model(), job.loader(1))
    (warning,) = warnings_in(capsys.readouterr().err)
    assert "config.json is not valid JSON" in warning


def test_a_trainer_is_made_even_if_stepring_cannot_be_imported(monkeypatch, capsys):
    monkeypatch.setenv("STEPRING_AUTO_INSTRUMENT", "true")
    monkeypatch.setitem(sys.modules, "stepring._auto", None)
    for _ in range(2):
        job.trainer()
    del sys._stepring_unusable
    assert len(warnings_in(capsys.readouterr().err)) == 1


LIGHTNING = """
    import os; __import__(os.environ["TEST_LIGHTNING_PACKAGE"])
    import torch
    from support import lightning_job as job
    torch.manual_seed(0)
    model = job.Model()
    job.trainer().fit(model, job.loader(4), job.loader(2))
    print("weights", model.layer.weight.tolist())
"""
KERAS = """
    import keras, numpy
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(numpy.random.rand(8, 2), numpy.ones(8), batch_size=2, verbose=0)
    print("weights", model.get_weights()[0].tolist())
"""
TRANSFORMERS = """
    import torch, transformers
    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}
    torch.manual_seed(0)
    model = Model(2, 1)
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=2, num_train_epochs=1, use_cpu=True, report_to=[]
    )
    rows = [{"x": row} for row in torch.rand(8, 2)]
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    print("weights", model.weight.tolist())
"""
SCRIPTS = {"lightning": LIGHTNING, "keras": KERAS, "transformers": TRANSFORMERS}


def environment(package):
    return {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "TEST_LIGHTNING_PACKAGE": package,
        "KERAS_BACKEND": "torch",
        "HF_HUB_OFFLINE": "1",
    }


def weights(result):
    return re.findall(r"weights (\[.*\])", result.stdout)


@functools.cache
def plain_weights(package):
    """Each script's weights without stepring, from one process: imports take most of the time."""
    result = run_script("".join(SCRIPTS.values()), env=environment(package))
    return dict(zip(SCRIPTS, weights(result), strict=True))


@pytest.mark.parametrize(
    ("framework", "package"),
    [
        *((framework, "pytorch_lightning") for framework in SCRIPTS),
        pytest.param("lightning", "lightning.pytorch", marks=pytest.mark.stress),
    ],
)
def test_stepring_run_records_each_batch_once_and_keeps_the_weights(framework, package):
    recorded = run_script(SCRIPTS[framework], prefix=RUN, env=environment(package))
    assert weights(recorded) == [plain_weights(package)[framework]]
    assert warnings_in(recorded.stderr) == []
    assert (batches(), stepring.open_run().report()["state"]) == (4, "finished")
