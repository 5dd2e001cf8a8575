"""The DCGM exporter's counters file, as a list of further fields to sample."""

import codecs
import csv
import itertools
import re
import unicodedata
from collections.abc import Container
from typing import NamedTuple

from stepring.devices._source import Warn
from stepring.model import METRICS, Metric

MAX_BYTES = 1 << 20
MAX_FIELDS = 128
_MAX_WARNINGS = 10
_FORM = "DCGM_FI_NAME, gauge or counter, help text"
_KINDS = ("gauge", "counter", "label", "histogram", "summary")  # each has one value on the page
_HEADER = re.compile(r"(?!.*dcgm_[a-z]+_)(?=.*field)(?=.*type).*|sep=", re.IGNORECASE)
_UNIT = re.compile(r"\(in\s+([^()]{1,20})\)", re.IGNORECASE)
_RATE = re.compile(r"DCGM_FI_(DEV_PCIE_[RT]X_THROUGHPUT|PROF_(PCIE|NVLINK)_[RT]X_BYTES)")
_PADDING = " \t\"'\u200b\ufeff"
_CURRENT = re.compile(r"DCGM_(FI|EXP)_[A-Z0-9_]{1,80}")
# Of the 1.x names, these only lack the FI_DEV_.
_KEPT = re.compile(
    r"DCGM_(SM_CLOCK|(GPU|MEMORY)_TEMP|POWER_USAGE|TOTAL_ENERGY_CONSUMPTION|XID_ERRORS"
    r"|FB_(FREE|USED)|PCIE_([RT]X_THROUGHPUT|REPLAY_COUNTER)|[A-Z_]{1,20}_VIOLATION"
    r"|NVLINK_(BANDWIDTH|(REPLAY|RECOVERY)_ERROR_COUNT)_TOTAL)"
)
_RENAMED = {
    "DCGM_MEMORY_CLOCK": "MEM_CLOCK",
    **{f"DCGM_{each}_UTILIZATION": f"{each}_UTIL" for each in ("GPU", "MEM_COPY", "ENC", "DEC")},
    **{f"DCGM_RETIRED_PAGES_{each}": f"RETIRED_{each}" for each in ("SBE", "DBE", "PENDING")},
    **{
        f"DCGM_ECC_{bits}_{period}_TOTAL": f"ECC_{bits}_{period[:3]}_TOTAL"
        for bits in ("SBE", "DBE")
        for period in ("VOLATILE", "AGGREGATE")
    },
    **{
        f"DCGM_NVLINK_{each}_CRC_ERROR_COUNT_TOTAL": f"NVLINK_CRC_{each}_ERROR_COUNT_TOTAL"
        for each in ("FLIT", "DATA")
    },
    "DCGM_FI_DEV_GPU_TEMP_CELSIUS": "GPU_TEMP",  # since DCGM 4.6
}


class ExtraField(NamedTuple):
    name: str
    scale: float
    metric: Metric


class _Row(NamedTuple):
    field: str
    kind: str
    others: list[str]  # the cells that are left


def field_named(name: str) -> str | None:
    """Its usual DCGM_FI_ or DCGM_EXP_ name, or None. The exporter's page has the file's own."""
    name = name.upper()
    if name in _RENAMED:
        return f"DCGM_FI_DEV_{_RENAMED[name]}"
    if _CURRENT.fullmatch(name):
        return name
    return f"DCGM_FI_DEV_{found[1]}" if (found := _KEPT.fullmatch(name)) else None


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
    lines = re.split(r"\r\n?|\n", _decode(data))
    rows, problems = {}, {}
    for number, line in enumerate(lines, 1):
        try:
            if row := _row(line):
                rows[number] = row
        except ValueError as error:
            problems[number] = error
    if not rows:
        warn(f"dcgm_counters {path} has no row like `{_FORM}`. Is it the right file?")
        problems = dict(itertools.islice(problems.items(), 1))
    # A comma in one row's help is part of it. One more cell in every row is a column.
    if further := len(rows) > 1 and all(len(row.others) > 1 for row in rows.values()):
        warn(f"{path} has over 3 columns, which the exporter refuses. Its wordiest is the help")
    extras: dict[str, ExtraField] = {}
    for number, (field, kind, others) in rows.items():
        # A label is text, which the exporter puts on the other fields.
        if kind != "label" and field not in built_in and field not in extras:
            text = max(others, key=_wordiness) if further else ", ".join(others)
            try:
                extras[field] = _with_room(_extra(field, kind, text), extras)
            except ValueError as error:
                problems[number] = error
    for number, why in sorted(problems.items())[:_MAX_WARNINGS]:
        warn(f"{path}, line {number}: {lines[number - 1].strip()[:60]!r} is skipped: {why}")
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


def _row(line: str) -> _Row | None:
    """Its cells are told apart by what they hold, so the columns may be in any order."""
    line = " ".join(filter(None, unicodedata.normalize("NFKC", line).split(" ")))[:1000]
    bare = line.strip(_PADDING + ",;")
    if not bare or bare.startswith("#") or _HEADER.fullmatch(bare):
        return None
    cause = f"a row is `{_FORM}`, and this has no field's name"
    for text, delimiter in itertools.product((line, bare), ",;\t"):  # as a spreadsheet saves it
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
        cells = [stripped for cell in cells if (stripped := cell.strip(_PADDING))]
        if (name := next(filter(field_named, cells), None)) is None:
            continue
        cells.remove(name)
        if kind := next((cell for cell in cells if cell.lower() in _KINDS), None):
            cells.remove(kind)
            return _Row(field_named(name) or name, kind.lower(), cells)
        cause = "the type must be gauge, counter or label"
    raise ValueError(cause)


def _wordiness(cell: str) -> tuple[bool, int]:
    return bool(_UNIT.search(cell)), len(cell.split())


def _extra(field: str, kind: str, text: str) -> ExtraField:
    name = "nvidia_" + re.sub(r"^DCGM_(FI_(DEV_|PROF_)?)?", "", field).lower()
    unit = found[1].strip() if (found := _UNIT.search(text)) else ""
    # In these the files that NVIDIA ships, or has shipped, are at odds with DCGM's values.
    scale = 1.0
    if field.endswith("_VIOLATION") and unit.lower() in ("us", "\u03bcs"):
        scale = 1e-3
    elif field.startswith("DCGM_FI_PROF_") and unit == "%":
        scale = 100
    metric = Metric(unit, text[:200] or field)
    if field.startswith("DCGM_EXP_") and field.endswith("_STATUS"):
        metric = metric._replace(kind="code")
    elif kind == "counter" and not _RATE.fullmatch(field):
        metric = metric._replace(kind="counter")
    return ExtraField(name, scale, metric)


def _with_room(extra: ExtraField, extras: dict[str, ExtraField]) -> ExtraField:
    if len(extras) == MAX_FIELDS:
        raise ValueError(f"a file may add {MAX_FIELDS} fields")
    if extra.name in METRICS or any(extra.name == each.name for each in extras.values()):
        raise ValueError(f"{extra.name} is the name of another field")
    return extra
