"""Measures a window whose collectives were recorded: a rank is slow by its work, not its waits."""

from dataclasses import dataclass

import numpy as np

from stepring.steps._replay import Replay
from stepring.steps._table import (
    BACKWARD,
    DATA,
    FORWARD,
    OPTIMIZER,
    WAITING,
    Mask,
    Numbers,
    Phase,
    Seconds,
    StepTable,
    Values,
)
from stepring.steps._window import Memory, Window, middle, sort_steps

_ALIKE_SHARE = 0.025  # of a step: ranks whose work differs by less go at one pace
_BASELINE_STEPS = 8


@dataclass(frozen=True)
class ReplayedWindow(Window):
    """`seconds` has each phase's work, and then all the waiting."""

    replay: Replay
    stages: list[Numbers]  # the places of ranks that do the same work
    own: Mask  # the phases in which a rank can be slow: not checkpoints, validation or waiting
    excess_s: Seconds  # in those, over what its stage's healthy ranks took
    steady_s: Seconds  # by phase and rank: its mean in the ordinary steps, over theirs
    unsure: bool  # most of a stage has always been slower than the rest, which may have less to do

    @property
    def scale(self) -> float:
        """What has gone on from the first steps is taken to have gone on in the warm-up too."""
        return (len(self.ordinary) + self.table.warmup) / int(self.ordinary.sum())

    def saving_s(self, removed: Seconds, phase: int) -> Seconds:
        by_phase = np.zeros_like(self.seconds)
        by_phase[phase] = removed
        return self.saving_of(by_phase)

    def saving_of(self, removed_s: Seconds) -> Seconds:
        """The same, by phase, step and rank."""
        work_s = self.replay.without(removed_s[:-1] * self.ordinary[:, None])
        return (self.replay.real_s - self.replay.run(work_s)).astype(np.float32)

    def ideal_work_s(self) -> Values:
        """Each pass and update at the job's mean, and all else at the stage's."""
        replay, removed_s = self.replay, np.zeros_like(self.replay.totals_s)
        for places in self.stages:
            own = replay.totals_s[:, :, places]
            removed_s[:, :, places] = own - own.mean(axis=2, keepdims=True)
        work_s = replay.without(removed_s * self.own[:-1, None, None])
        for number in (FORWARD, BACKWARD, OPTIMIZER):
            if (pieces := (replay.phase == self.index_of(number)) & (replay.work_s > 0)).any():
                work_s[pieces] = replay.work_s[pieces].mean()
        return work_s


def measure_replayed(table: StepTable, replay: Replay, memory: Memory) -> ReplayedWindow:
    phases, played = (*table.phases, WAITING), replay.played
    totals = table.seconds.sum(axis=0)
    work = replay.totals_s.astype(np.float32)
    work[:, ~played] = np.median(work[:, played], axis=1, keepdims=True)
    for index, each in enumerate(table.phases):
        if each.aside:  # which may be why a step was not played
            work[index, ~played] = table.seconds[index, ~played]
    seconds = np.concatenate([work, np.maximum(totals - work.sum(axis=0), 0)[None]])
    own = np.array([not each.aside and each != WAITING for each in phases])
    ends_s = totals.cumsum(axis=0, dtype=float) + replay.start_s - replay.start_s.max()
    step_s = np.diff(ends_s.max(axis=1), prepend=0).astype(np.float32)
    stages = [np.flatnonzero(replay.stage == each) for each in range(replay.stage.max() + 1)]

    # First by each stage's median rank, to leave out the stalls; then by its healthy ranks.
    late = seconds[own].sum(axis=0)
    for places in stages:
        late[:, places] -= middle(late[:, places].reshape(len(late), -1))[:, None]
    if alone := [int(places[0]) for places in stages if len(places) == 1]:
        late[:, alone] = (each := seconds[own].sum(axis=0)[:, alone]) - np.median(each, axis=0)
    aside = seconds[:-1][~own[:-1]].sum(axis=0) * (len(table.ranks) > 1)
    stalls, ordinary = sort_steps(table, phases, seconds, late + aside, step_s, memory, played)
    # A wait in the first step may be for what a rank did before the window.
    stalls = [stall for stall in stalls if stall.at or stall.place is not None or table.index]
    median_step_s = float(np.median(step_s[ordinary]))
    before = _baseline(table, phases, seconds[:, ordinary], memory)

    usual, unsure = np.empty_like(seconds), False
    by_phase, in_all = seconds[:, ordinary].mean(axis=1), seconds[own][:, ordinary].sum(axis=0)
    means, steady = in_all.mean(axis=0), np.empty_like(by_phase)
    growth = means - before[own].sum(axis=0)
    for places in stages:
        apart = in_all[:, places] - in_all[:, places].mean(axis=1, keepdims=True)
        error_s = float(np.median(apart.std(axis=0))) / len(in_all) ** 0.5
        alike_s = max(_ALIKE_SHARE * median_step_s, 5 * error_s)
        elsewhere = np.delete(means, places) if len(stages) > 1 else None
        healthy, doubt = _healthy(means[places], growth[places], elsewhere, alike_s)
        usual[:, :, places] = middle(seconds[:, :, places[healthy]])[:, :, None]
        pace = np.median(by_phase[:, places[healthy]], axis=1, keepdims=True)
        steady[:, places] = by_phase[:, places] - pace
        unsure |= doubt
    if alone:  # with no peer, a rank is compared with its own past, as the others have changed
        ratios = seconds[own].sum(axis=0) / np.maximum(before[own].sum(axis=0), 1e-9)
        usual[:, :, alone] = before[:, None, alone] * np.maximum(middle(ratios), 1)[:, None]
    excess = (seconds - usual) * own[:, None, None]
    steady[:, alone] = excess[:, ordinary][:, :, alone].mean(axis=1)
    usual_s = middle(seconds)
    waits = [each.number == DATA for each in phases]
    usual_s[waits] = usual[waits].max(axis=2)  # of the healthy ranks of the stage that reads input
    return ReplayedWindow(
        table=table,
        phases=phases,
        carried=0,
        seconds=seconds,
        usual_s=usual_s,
        late_s=np.maximum(excess.sum(axis=0), 0),
        step_s=step_s,
        median_step_s=median_step_s,
        stalls=stalls,
        ordinary=ordinary,
        blind=None,
        replay=replay,
        stages=stages,
        own=own,
        excess_s=excess,
        steady_s=steady * own[:, None],
        unsure=unsure,
    )


def _baseline(
    table: StepTable, phases: tuple[Phase, ...], seconds: Seconds, memory: Memory
) -> Seconds:
    """Each rank's mean by phase in the attempt's first steps."""
    first = seconds[:, :_BASELINE_STEPS].mean(axis=1)
    ranks = table.ranks.tobytes()
    if memory.first_work[0] != ranks:
        memory.first_work = ranks, dict(zip(phases, first, strict=True))
    return np.array([memory.first_work[1].get(phase, np.zeros(first.shape[1])) for phase in phases])


def _healthy(
    means: Seconds, growth: Seconds, elsewhere: Seconds | None, alike_s: float
) -> tuple[Mask, bool]:
    """Which of a stage's ranks set its pace, and whether that is in doubt.

    It is the quickest quarter and those like them, so that a slow majority is seen. Fewer than that
    are a fast minority, as are any that have sped up, or that alone are unlike the other stages.
    """
    ordered = np.sort(means)
    pace = ordered[(len(means) - 1) // 4]
    if len(means) > 8:  # by the narrower side, since a slow majority can begin just above the pace
        below, above = (ordered[(len(means) - 1) * eighths // 8] for eighths in (1, 3))
        alike_s = max(alike_s, 4 * float(min(pace - below, above - pace)))
    quick: Mask = means <= pace + alike_s
    if 2 * quick.sum() >= len(means):
        return quick & (means >= pace - alike_s), False
    sped_up, slowed = -float(np.median(growth[quick])), float(np.median(growth[~quick]))
    usual = np.nan if elsewhere is None else np.median(elsewhere)
    odd = abs(np.median(means[~quick]) - usual) < abs(pace - usual) and slowed <= alike_s
    if odd or sped_up > max(slowed, alike_s):
        return ~quick, False
    return quick, bool(slowed <= alike_s)
