"""`stepring serve`: receives OTLP into run directories. Nothing here is public."""

from stepring.serve._access import TOKEN_VARIABLE, read_access
from stepring.serve._forward import forwarding
from stepring.serve._printer import FindingPrinter
from stepring.serve._server import serving
from stepring.serve._watch import Watch
from stepring.serve._zeromq import serving_zeromq

__all__ = [
    "TOKEN_VARIABLE",
    "FindingPrinter",
    "Watch",
    "forwarding",
    "read_access",
    "serving",
    "serving_zeromq",
]
