"""Runs every Keras case on the back end that KERAS_BACKEND names, and writes cases.json.

Importing a back end takes longer than all the cases, so they share this process.
"""

import contextlib
import copy
import gc
import io
import json
import pickle
import runpy
import threading
import time
import traceback
from pathlib import Path
from unittest import mock

import keras
import numpy as np

import stepring
from stepring import _warn
from stepring.adapters.keras import StepringCallback
from stepring.recording._recorder import current_recorder
from support import injection, journal

X = np.random.default_rng(0).normal(size=(20, 3)).astype("float32")
Y = X.sum(axis=1, keepdims=True)
PAUSE_S = 0.05
CASES = []


def case(function):
    CASES.append(function)
    return function


def new_model(optimizer="sgd", **options):
    keras.utils.set_random_seed(1)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
    model.compile(optimizer=optimizer, loss="mse", **options)
    return model


def fit(model, *callbacks, data=None, **options):
    """Five batches an epoch."""
    given = {"x": X, "y": Y, "batch_size": 4} if data is None else {"x": data, "shuffle": False}
    model.fit(callbacks=list(callbacks), verbose=0, **(given | options))


def recorded(callback):
    return {
        "path": callback.path,
        "spans": journal.spans(callback.path),
        "events": journal.own_events(callback.path),
        "state": stepring.open_run(callback.path).report()["state"],
        "closed": current_recorder() is None,
    }


def record(model, *others, **options):
    callback = StepringCallback()
    fit(model, callback, *others, **options)
    return recorded(callback)


def record_failure(model, callback, *callbacks, **options):
    try:
        fit(model, *callbacks, **options)
    except BaseException as error:
        return recorded(callback) | {"raised": type(error).__name__}
    raise AssertionError("the fit did not raise")


def weights(model):
    return [each.tobytes().hex() for each in model.get_weights()]


def batches(count=5, fail_at=None, pause=0):
    for index in range(count):
        if index == fail_at:
            raise OSError("no such shard")
        time.sleep(pause)
        yield X[:4], Y[:4]


class Raiser(keras.callbacks.Callback):
    def __init__(self, epoch, batch, error=RuntimeError):
        super().__init__()
        self.at, self.error = (epoch, batch), error

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if (self.epoch, batch) == self.at:
            raise self.error("on purpose")


@case
def whole_fit():
    options = {"epochs": 2, "validation_data": (X, Y)}
    plain = new_model("adam")
    fit(plain, keras.callbacks.ModelCheckpoint("plain.keras"), **options)
    model = new_model("adam")
    result = record(model, keras.callbacks.ModelCheckpoint("{epoch}.keras"), **options)
    return result | {
        "weights": [weights(each) for each in (plain, model, keras.saving.load_model("2.keras"))],
        "history": model.history.history["loss"],
        "left_on_model": sorted(vars(model).keys() - vars(plain).keys()),
    }


@case
def dispatch():
    class Spy(keras.callbacks.Callback):
        async_safe = True

        def on_train_batch_end(self, batch, logs=None):
            on_main.add(threading.current_thread() is threading.main_thread())

    model, on_main = new_model(), set()
    fit(model, Spy())
    without, on_main = sorted(on_main), set()
    return record(model, Spy()) | {"without": without, "with": sorted(on_main)}


@case
def slow_input():
    return record(new_model(), data=batches(4, pause=PAUSE_S))


@case
def several_steps_a_call():
    plain = new_model(steps_per_execution=2)
    fit(plain, epochs=2)
    model = new_model(steps_per_execution=2)
    result = record(model, epochs=2) | {"weights": [weights(plain), weights(model)]}
    result["report"] = stepring.open_run(result["path"]).report()
    # Each whole fit shows the truth about the step at which its last epoch begins.
    for name, options in (("rounded", {"steps_per_epoch": 3}), ("whole", {})):
        result[name] = [
            record(model, epochs=4, initial_epoch=first, **options)["spans"] for first in (0, 3)
        ]
    return result


@case
def accumulation():
    return record(new_model(keras.optimizers.SGD(gradient_accumulation_steps=2)))


@case
def failures():
    model, callback = new_model(), StepringCallback()

    def failing(*others, **options):
        return record_failure(model, callback, callback, *others, **options)

    def refuse(*_):
        raise RuntimeError("on purpose")

    hooks = keras.callbacks.LambdaCallback
    Path("file").touch()
    return {
        "batch": failing(Raiser(0, 3)),
        "again": fit(model, callback) or recorded(callback),
        "interrupt": failing(Raiser(0, 3, KeyboardInterrupt)),
        "input": failing(data=batches(9, fail_at=6)),
        "save": failing(keras.callbacks.ModelCheckpoint("file/model.keras")),
        "validation": failing(hooks(on_test_begin=refuse), validation_data=(X, Y)),
        "begin": failing(hooks(on_train_begin=refuse)),
        "end": failing(hooks(on_train_end=refuse)),
        "step": failing(x=X[:, :2]),
    }


@case
def backups():
    model, result = new_model(), {}
    for order, direction in (("before", 1), ("after", -1)):
        callback = StepringCallback(run=order)
        pair = [keras.callbacks.BackupAndRestore(order), callback][::direction]
        first = record_failure(model, callback, *pair, Raiser(1, 3), epochs=2)
        fit(model, *pair, epochs=2)
        model._initial_epoch = None  # Keras would begin every later fit there
        result[order] = {"first": first, "both": recorded(callback)}
    return result


@case
def resume_of_unknown_length():
    model = new_model()
    untrained = record(model, data=batches(3), initial_epoch=1, epochs=2)
    return {
        "untrained": untrained,
        "trained": record(model, data=batches(3), initial_epoch=1, epochs=2),
    }


@case
def busy_callbacks():
    model, inner = new_model(), new_model()
    ours, second = StepringCallback(), StepringCallback()
    copies = []

    def meddle(batch, logs):
        if batch == 1:
            copies.extend([pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)])
            model.make_train_function(force=True)

    def digress(epoch, logs):
        model.train_on_batch(X[:4], Y[:4])
        fit(inner, StepringCallback())
        with contextlib.suppress(ValueError):
            model.evaluate("not data")

    hooks = keras.callbacks.LambdaCallback(on_train_batch_end=meddle, on_epoch_end=digress)
    fit(model, ours, second, ours, hooks)
    return recorded(ours) | {"paths": [each.path for each in (second, *copies)]}


@case
def joined():
    model, callback = new_model(), StepringCallback()
    with stepring.start():
        fit(model, callback)
        fit(model, callback)
    return recorded(callback)


@case
def unseen_exception():
    model, first = new_model(), StepringCallback()

    def interrupt(*_):
        raise KeyboardInterrupt

    model._should_eval = interrupt
    with contextlib.suppress(KeyboardInterrupt):
        fit(model, first, validation_data=(X, Y))
    return {"next": record(model), "first": recorded(first)}


@case
def foreign_loop():
    callback = StepringCallback()
    for _ in range(2):
        hooks = keras.callbacks.CallbackList([callback], model=new_model())
        hooks.on_train_begin()
        hooks.on_train_end()
    return {"path": callback.path}


@case
def other_version():
    class Renamed(keras.callbacks.BackupAndRestore):
        _save_model = property()

        def on_epoch_end(self, epoch, logs=None):
            self.model.save_weights("renamed.weights.h5")

    model = new_model()
    record(model, Renamed("renamed"))
    return record(model, Renamed("renamed"))


@case
def before_version_3_7():
    if keras.backend.backend() != "torch":
        return {}
    from keras.src.backend.torch import trainer

    class Older(trainer.TorchEpochIterator):
        _enumerate_iterator = property()

        def enumerate_epoch(self):
            for step, batch in enumerate(self._get_iterator()):
                yield step, step, [batch]

        def __iter__(self):
            return self.enumerate_epoch()

    with mock.patch.object(trainer, "TorchEpochIterator", Older):
        return record(new_model())


@case
def example():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "keras_fit.py"))
    return {"output": output.getvalue()}


@case
def injected():
    """Last, as auto-instrumentation stays attached. It brings the callback."""

    def build():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile(optimizer="sgd", loss="mse")
        return model

    kept = build()
    first = kept.get_weights()

    def job(recorded, *others, **options):
        # On JAX, Keras leaves a model unusable after an interrupt in a batch.
        model = build() if keras.backend.backend() == "jax" else kept
        model.set_weights(first)
        data = {"x": X[:12], "y": Y[:12], "shuffle": False}
        return lambda: fit(model, *others, **data, **options) or weights(model)

    def saving(recorded):
        saver = keras.callbacks.ModelCheckpoint("injected.weights.h5", save_weights_only=True)
        return job(recorded, saver, validation_data=(X[:4], Y[:4]))

    def failing(recorded):
        return job(recorded, Raiser(0, 1, injection.ProgramError))

    # All but a back end's own class is the same on each.
    if own := {"jax": "_JaxBatches", "tensorflow": "_TensorFlowBatches"}.get(
        keras.backend.backend()
    ):
        tried, problems = injection.survey(job, only=own)
    else:
        tried, problems = injection.survey(job, saving, failing)
    return {"tried": tried, "problems": problems}


def main():
    gc.freeze()  # or each full collection walks the back end
    results = {}
    for function in CASES:
        _warn._given.clear()
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            try:
                result = function()
            except Exception:
                result = {"crash": traceback.format_exc()}
        results[function.__name__] = result | {"stderr": stderr.getvalue()}
    Path("cases.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
