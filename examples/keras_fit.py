"""Records a Keras fit. KERAS_BACKEND chooses tensorflow, torch or jax."""

import keras
import numpy as np

import stepring
from stepring.adapters.keras import StepringCallback

x = np.random.default_rng(0).normal(size=(320, 8)).astype("float32")
y = x.sum(axis=1, keepdims=True)

model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
model.compile(optimizer="sgd", loss="mse")

callback = StepringCallback()
saver = keras.callbacks.ModelCheckpoint("model.keras")
model.fit(x, y, epochs=2, validation_split=0.2, callbacks=[callback, saver], verbose=0)

report = stepring.open_run(callback.path).report()
for span in report["spans"]:
    print(f"{span['name']}: {span['count']} in {span['total_s']:.3f} s")
print(f"For more: stepring report {callback.path}")
