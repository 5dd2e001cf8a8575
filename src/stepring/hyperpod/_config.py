"""The SDK's configuration, as code and its JSON file give it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from enum import StrEnum
from functools import partial
from typing import TypeVar

from stepring.config import (
    absolute,
    parse_boolean,
    parse_option,
    read_json_object,
    shown,
    unknown_name,
)

FILE_NAME = "sagemaker-hyperpod-observability.json"

_Member = TypeVar("_Member", bound=StrEnum)


class ExporterType(StrEnum):
    """Where events go, besides the journal."""

    OTLP = "otlp"
    STDOUT = "stdout"


class FrameworkType(StrEnum):
    """A framework that has an adapter."""

    PYTORCH_LIGHTNING = "pytorch_lightning"
    KERAS = "keras"


@dataclass
class OTLPConfig:
    """The collector, which is spoken to in gRPC. `timeout` is in seconds."""

    endpoint: str | None = None
    timeout: float | None = None
    insecure: bool | None = None

    def __post_init__(self) -> None:
        _collector(vars(self), "OTLPConfig's ")


@dataclass
class Config:
    """What is left out comes from the environment, then the JSON file, then the defaults."""

    exporters: Sequence[ExporterType | str] | None = None
    frameworks: Sequence[FrameworkType | str] | None = None
    auto_instrument: bool | None = None
    otlp_config: OTLPConfig | None = None
    all_ranks: bool | None = None

    def __post_init__(self) -> None:
        from_code(self)


def from_code(config: Config | None) -> dict[str, object]:
    """The values that are given, checked, with those of `otlp_config` among the rest."""
    if config is None:
        return {}
    if not isinstance(config, Config):
        raise ValueError(f"config must be a stepring.hyperpod.Config, not {type(config).__name__}")
    return _values(vars(config), "Config's ")


def from_file() -> dict[str, object]:
    """Like `from_code`, for the file in the working directory, if there is one."""
    if not os.path.lexists(FILE_NAME):
        return {}
    path = absolute(FILE_NAME)
    return _values(read_json_object(path), f"{path}: ")


def member(kind: type[_Member], name: object, where: str) -> _Member:
    valid = [each.value for each in kind]
    text = name.strip().lower() if isinstance(name, str) else shown("", name)
    if text not in valid:
        raise ValueError(f"{where}: unknown name {shown('', name)}. {unknown_name(text, valid)}")
    return kind(text)


def _members(kind: type[StrEnum], value: object, where: str) -> list[str]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set | frozenset):
        raise ValueError(f"{where} must be a list of names, not {shown('', value)}")
    return sorted({member(kind, name, where).value for name in names})


def boolean(value: object, where: str) -> bool:
    try:
        return parse_boolean(value)
    except ValueError as error:
        raise ValueError(f"{where} {error}, not {shown('', value)}") from None


_PARSERS: dict[str, Callable[[object, str], object]] = {
    "exporters": partial(_members, ExporterType),
    "frameworks": partial(_members, FrameworkType),
    "auto_instrument": boolean,
    "all_ranks": boolean,
}


def _given(content: Mapping[str, object], kind: type, where: str) -> dict[str, object]:
    valid = [field.name for field in fields(kind)]
    for key in content:
        if key not in valid:
            hint = unknown_name(str(key), valid)
            raise ValueError(f"{where.rstrip('.: ')}: unknown key {shown('', key)}. {hint}")
    return {key: value for key, value in content.items() if value is not None}


def _values(content: Mapping[str, object], where: str) -> dict[str, object]:
    given = _given(content, Config, where)
    collector = given.pop("otlp_config", {})
    if isinstance(collector, OTLPConfig):
        collector = vars(collector)
    if not isinstance(collector, Mapping):
        raise ValueError(
            f"{where}otlp_config must hold endpoint, timeout and insecure, but is of type"
            f" {type(collector).__name__}"
        )
    values = {key: _PARSERS[key](value, where + key) for key, value in given.items()}
    return values | _collector(collector, f"{where}otlp_config.")


def _collector(content: Mapping[str, object], where: str) -> dict[str, object]:
    given = _given(content, OTLPConfig, where)
    return {key: parse_option(key, value, where + key) for key, value in given.items()}
