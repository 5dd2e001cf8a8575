"""What the Keras callback adds to a batch.

A real batch varies by more than the whole gate. So this runs Keras's own `fit` with steps that do
nothing, on PyTorch, where a batch has the most spans.
"""

import itertools
import sys

from benchmarks.gates import Gate, Work

BATCHES = 20_000


def fits_with(name, callback):
    import keras
    import numpy as np

    class Idle(keras.optimizers.SGD):
        def scale_loss(self, loss):
            return loss

        def apply(self, gradients):
            pass

    class Repeated(keras.utils.PyDataset):
        num_batches = None

        def __getitem__(self, index):
            return np.zeros((1, 1)), np.zeros((1, 1))

    class Source(keras.callbacks.Callback):
        """Swaps the loader, whose cost for each batch would hide the callback's."""

        def on_train_begin(self, logs=None):
            source = sys._getframe(2).f_locals["epoch_iterator"]
            source._get_iterator = lambda: itertools.repeat(None)

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    optimizer = Idle()
    model.compile(optimizer=optimizer, loss="mse", jit_compile=False)

    def train_function(batches):
        optimizer.apply(optimizer.scale_loss(None))
        return {}

    model.train_function = train_function
    # A batch-end hook keeps the others off the thread pool, which would add noise.
    callbacks = [Source(), callback, keras.callbacks.TerminateOnNaN()]

    def loop(count):
        model.fit(Repeated(), steps_per_epoch=count, callbacks=callbacks, shuffle=False, verbose=0)

    return Work(name, loop, BATCHES)


def test_callback(recorder, journalled, measure, sdk_span, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    import keras

    from stepring.adapters.keras import StepringCallback

    empty = fits_with("empty callback", keras.callbacks.Callback())
    work = fits_with("Keras callback, a batch", StepringCallback())
    done = measure(work, Gate(sdk_span, 1 / 4), over=empty)

    counts = {row["name"]: row["count"] for row in journalled()["spans"]}
    names = ("DATA", "BATCH", "FORWARD", "BACKWARD", "OPTIMIZER")
    assert {name: counts.get(name) for name in names} == dict.fromkeys(names, done)
