"""A hand-written JAX loop. Run it, then `stepring report`.

Spans go around a jitted function: inside, they would run once, as it is traced. JAX returns before
the device has finished, so the device's time shows wherever the host next waits for a result.
"""

import jax
import jax.numpy as jnp
import numpy as np

import stepring


def batches(count):
    generator = np.random.default_rng(0)
    for _ in range(count):
        x = generator.normal(size=(256, 16)).astype("float32")
        yield x, x.sum(axis=1)


@jax.jit
def train_step(weights, x, y):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((x @ w - y) ** 2))(weights)
    return weights - 0.05 * gradient, loss


with stepring.start() as recorder:
    weights = jnp.zeros(16)
    for x, y in recorder.iterate(batches(100)):
        with recorder.span("BATCH"):  # the first one compiles, which the report calls warm-up
            weights, loss = train_step(weights, x, y)
        if recorder.step % 25 == 0:
            recorder.emit("LOSS", value=float(loss))
