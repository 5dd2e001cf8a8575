"""XGBoost, with each boosting round as a batch. Run it, then `stepring report`.

Any library with callbacks can be recorded like this: X_START and X_END pair into a span X.
"""

import numpy as np
import xgboost

import stepring


class RecordRounds(xgboost.callback.TrainingCallback):
    def __init__(self, recorder):
        super().__init__()
        self.recorder = recorder

    def before_iteration(self, model, epoch, evals_log):
        self.recorder.emit("BATCH_START", model.num_boosted_rounds())  # right after a resume too
        return False

    def after_iteration(self, model, epoch, evals_log):
        self.recorder.emit("BATCH_END")
        return False


with stepring.start() as recorder:
    x = np.random.default_rng(0).normal(size=(2000, 16))
    data = xgboost.DMatrix(x, label=np.sin(x.sum(axis=1)))
    with recorder.span("TRAINING"):
        booster = xgboost.train({"nthread": 1}, data, 30, callbacks=[RecordRounds(recorder)])
    with recorder.checkpoint():
        booster.save_model("model.ubj")
