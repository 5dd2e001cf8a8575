"""Imports the dumps of PyTorch's Flight Recorder, which has each rank's latest collectives."""

from stepring.files.dumps._dump import dumps_among
from stepring.files.dumps._import import import_dumps

__all__ = ["dumps_among", "import_dumps"]
