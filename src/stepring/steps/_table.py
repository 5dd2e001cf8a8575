"""The step table: what each rank did in each step of a window."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from stepring.model import INFERENCE, SECOND

Seconds = npt.NDArray[np.float32]
Numbers = npt.NDArray[np.int64]
Values = npt.NDArray[np.float64]
Mask = npt.NDArray[np.bool_]
Records = npt.NDArray[np.void]
_Array = TypeVar("_Array", Values, Numbers)

# The numbers of csrc/spans/phases.h.
CHECKPOINT, VALIDATION, DATA, BATCH, FORWARD, BACKWARD, OPTIMIZER = 1, 2, 3, 5, 6, 8, 10
LAST_PHASE = 19
CHANGES = ""  # as a signal's event: the training thread's changes of phase


class Phase(NamedTuple):
    """Sorting puts phases in the order in which they come in a step."""

    place: int  # the standard phase that it is, or follows
    number: int
    name: str
    collective: bool

    @property
    def aside(self) -> bool:
        """Whether it is work that comes between steps, and makes none of them long."""
        return self.number in (CHECKPOINT, VALIDATION) or self.name == INFERENCE


WAITING = Phase(0, -1, "COMM", True)  # for other ranks, where that is known apart from work


class Signal(NamedTuple):
    """Asks for the spans or single events of one name as operations, and for a column of them."""

    event: str
    column: str = ""
    measure: Literal["seconds", "count", "sum", "last"] = "seconds"
    attribute: str = ""  # for `sum` and `last`
    # Whether the spans lie over others, and take no time from any phase; or those with attributes.
    overlay: bool | Literal["described"] = False


@dataclass(frozen=True)
class Operations:
    """By rank, and then in order of start. Each belongs to the step in which it began."""

    rows: Records  # Operation, of csrc/steps/operations.h
    attributes: Records
    texts: Sequence[str]  # that names, keys and values number

    def by_place(self) -> "Operations":
        order = np.argsort(self.rows["place"], kind="stable")
        attributes = self.attributes.copy()
        attributes["operation"] = np.argsort(order)[attributes["operation"]]
        return Operations(self.rows[order], attributes, self.texts)

    def number_of(self, text: str) -> int:
        return self.texts.index(text) if text in self.texts else -1

    def named(self, name: str) -> Mask:
        mask: Mask = self.rows["name"] == self.number_of(name)
        return mask

    def values(self, key: str) -> Values:
        """Each one's attribute, with NaN where it is absent or no number."""
        return self._spread(key, np.full(len(self.rows), np.nan), is_text=False)

    def text_numbers(self, key: str) -> Numbers:
        """Each one's attribute as its number in `texts`, with -1 where it is absent or no text."""
        return self._spread(key, np.full(len(self.rows), -1, np.int64), is_text=True)

    def _spread(self, key: str, values: _Array, *, is_text: bool) -> _Array:
        found = self.attributes[np.flatnonzero(self.attributes["key"] == self.number_of(key))]
        found = found[found["is_text"] == is_text]
        values[found["operation"]] = found["value"]
        return values

    def column(self, signal: Signal, shape: tuple[int, int]) -> Values:
        """By step and rank. `last` is NaN where a step has none, and the others are 0."""
        column = np.full(shape, np.nan) if signal.measure == "last" else np.zeros(shape)
        if signal.event not in self.texts:
            return column
        chosen = self.named(signal.event)
        rows = self.rows[chosen]
        if signal.measure == "seconds":
            values = np.maximum(rows["end_ns"] - rows["start_ns"], 0) / SECOND
        elif signal.measure == "count":
            values = np.ones(len(rows))
        else:
            values = self.values(signal.attribute)[chosen]
        known = ~np.isnan(values)
        cells = rows["step"][known], rows["place"][known]
        if signal.measure == "last":
            column[cells] = values[known]
        else:
            np.add.at(column, cells, values[known])
        return column


@dataclass(frozen=True)
class StepTable:
    """A step runs from the end of one batch to the end of the next.

    The last axes of the arrays are phase, step and rank, in that order.
    """

    attempt: int  # from 1
    index: int
    epoch: int | None  # counted from 0 within the attempt; None unless it is all in one
    steps: Numbers
    start_ns: int
    end_ns: Numbers
    ranks: Numbers
    all_ranks: bool  # if not, those here may be waiting for one that is out of view
    whole: bool  # and each of them has steps here
    clocks: Numbers  # the same number, from 0, for ranks that share a clock
    warmup: int  # how many steps were left out just before these
    axes: Mapping[str, Numbers]  # each rank's coordinate in the job's layout, or -1
    phases: tuple[Phase, ...]
    seconds: Seconds
    step_before: int
    before: Seconds  # [phase, rank], of the step before the first
    columns: Mapping[str, Values]  # those that signals asked for
    operations: Operations  # and their events, on the run's timeline
    sizes: Seconds  # each step's tokens, or else other work, on its busiest rank; 0 if unknown
    training: int = 0  # how many others came before it in the process, as in a sweep
    warmup_s: Seconds | None = None  # [phase, step], the lowest rank's, if they came just before

    def phase(self, name: str) -> int | None:
        """Its place along the first axis of `seconds`."""
        return next((index for index, each in enumerate(self.phases) if each.name == name), None)
