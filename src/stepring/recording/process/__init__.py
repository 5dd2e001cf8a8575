"""What a launch, an exec, a fork and the exit mean for a recorder, and the helper it starts."""

from stepring.recording.process._exec import watch_for_exec
from stepring.recording.process._exit import ExitWatch
from stepring.recording.process._fork_warning import excuse_our_threads
from stepring.recording.process._helper_command import helper_command, python_command
from stepring.recording.process._launch_time import start_up_began_ns

__all__ = [
    "ExitWatch",
    "excuse_our_threads",
    "helper_command",
    "python_command",
    "start_up_began_ns",
    "watch_for_exec",
]
