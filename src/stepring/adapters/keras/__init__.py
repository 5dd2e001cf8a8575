"""Records a Keras 3 fit, on the TensorFlow, PyTorch or JAX back end."""

from typing import TYPE_CHECKING, Any, Unpack

from stepring.adapters.keras._fit import record_fit
from stepring.config import GivenOptions
from stepring.recording import Attachment, guarded_and_retried

__all__ = ["StepringCallback"]

if TYPE_CHECKING:
    _Callback = Any  # Keras has no type annotations
else:
    try:
        from keras.callbacks import Callback as _Callback
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "keras":
            raise
        raise ModuleNotFoundError(
            "StepringCallback needs the keras extra: pip install 'keras>=3'", name="keras"
        ) from None


class StepringCallback(_Callback):  # type: ignore[misc]
    """Records each `Model.fit`. The options are those of `stepring.start()`."""

    def __init__(self, **options: Unpack[GivenOptions]) -> None:
        super().__init__()
        self._attachment = Attachment(options)

    @property
    def path(self) -> str | None:
        """The run directory of the latest fit, or None before there is one."""
        return self._attachment.path

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_model": None}

    # The only hook. Overriding one for the end of a batch would turn off asynchronous dispatch,
    # and what the others mark depends on our place among the callbacks.
    @guarded_and_retried
    def on_train_begin(self, logs: object = None) -> None:
        record_fit(self, self._attachment)
