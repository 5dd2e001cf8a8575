"""The DCGM exporter's counters file, as a list of further fields to sample."""

import codecs
import re
from collections.abc import Container
from typing import NamedTuple

from stepring.devices._source import Warn
from stepring.model import METRICS, Metric

MAX_BYTES = 1 << 20
MAX_FIELDS = 128
_MAX_WARNINGS = 10
_SEPARATOR = re.compile(r"[ \t]*[,;][ \t]*|\t+")  # a spreadsheet may have saved it
_PADDING = " \t\"'\u00a0\u200b\ufeff"


class ExtraField(NamedTuple):
    name: str
    scale: float
    metric: Metric


def read_counters(path: str, built_in: Container[str], warn: Warn) -> dict[str, ExtraField]:
    """By DCGM's name for each. A bad row is named and skipped."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        warn(f"dcgm_counters {path} cannot be read ({error.strerror}), so it adds no fields")
        return {}
    if len(data) > MAX_BYTES:
        warn(f"dcgm_counters {path} is over 1 MiB, so it adds no fields. Is it the right file?")
        return {}
    extras: dict[str, ExtraField] = {}
    problems = []
    for number, line in enumerate(re.split(r"\r\n?|\n", _decode(data)), 1):
        try:
            row = _row(line)
            if row and row[0] not in built_in and row[0] not in extras:
                _check_room(row[1], extras)
                extras[row[0]] = row[1]
        except ValueError as error:
            problems.append(f"{path}, line {number}: {line.strip()[:60]!r} is skipped: {error}")
    for problem in problems[:_MAX_WARNINGS]:
        warn(problem)
    if len(problems) > _MAX_WARNINGS:
        warn(f"{path}: {len(problems) - _MAX_WARNINGS} more rows are skipped")
    return extras


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def _row(line: str) -> tuple[str, ExtraField] | None:
    line = " ".join(filter(None, line.split(" ")))[:1000].strip(_PADDING)
    if not line.strip(_PADDING + ",;") or line.startswith("#"):
        return None
    cells = [cell.strip(_PADDING) for cell in _SEPARATOR.split(line, maxsplit=2)]
    if len(cells) < 3:
        raise ValueError("a row is `DCGM_FI_NAME, gauge or counter, help text`")
    field, kind, text = cells[0].upper(), cells[1].lower(), cells[2].rstrip(_PADDING + ",;")
    if not re.fullmatch(r"DCGM_FI_[A-Z0-9_]{1,80}", field):
        raise ValueError("a field's name is DCGM_FI_ and then letters, digits and underscores")
    if kind == "label":  # text, which the exporter puts on the other fields
        return None
    if kind not in ("gauge", "counter"):
        raise ValueError("the type must be gauge or counter")
    name = "nvidia_" + re.sub(r"^DCGM_FI_(DEV_|PROF_)?", "", field).lower()
    found = re.search(r"\(in\s+([^()]{1,20})\)", text, re.IGNORECASE)
    unit = found[1].strip() if found else ""
    # DCGM counts violations in nanoseconds, though most copies of its file say otherwise.
    scale = 1e-3 if field.endswith("_VIOLATION") and unit.lower() in ("us", "µs") else 1
    metric = Metric(unit, text[:200] or field, "counter" if kind == "counter" else "gauge")
    return field, ExtraField(name, scale, metric)


def _check_room(extra: ExtraField, extras: dict[str, ExtraField]) -> None:
    if len(extras) == MAX_FIELDS:
        raise ValueError(f"a file may add {MAX_FIELDS} fields")
    if extra.name in METRICS or any(extra.name == each.name for each in extras.values()):
        raise ValueError(f"{extra.name} is the name of another field")
