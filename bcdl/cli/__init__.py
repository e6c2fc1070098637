"""The `bcdl` command. It answers `--help` by itself, and turns mistakes into short messages."""

import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from bcdl import __version__
from bcdl.cli import usage
from bcdl.errors import BcdlError, require, suggest
from bcdl.runs.config.memory import enough_memory
from bcdl.runs.config.schema import JOBS, KEYS
from bcdl.runs.terminal import describe, printable_lines


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command line and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A log should keep up with its job, and no class name should end one.
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    try:
        with _stoppable(), enough_memory("Close other programs, or use a larger machine."):
            _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except BrokenPipeError:  # the reader, `head` for one, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (BcdlError, OSError) as error:
        _complain(f"Error: {describe(error)}", error)
        return 1
    except KeyboardInterrupt as stop:
        _complain("Stopped.", stop)
        return 128 + (stop.args[0] if stop.args else signal.SIGINT)
    return 0


def _dispatch(words: list[str]) -> None:
    if "--version" in words:
        print(f"bcdl {__version__}")
        return
    command = next((word for word in words if not word.startswith("-")), None)
    if command is None:
        require(set(words) <= {"-h", "--help"}, "Name a command. `bcdl --help` lists them.")
        print(usage.overview())
        return
    require(command in KEYS, f"There is no command {command!r}. {suggest(command, KEYS)}")
    words.remove(command)
    if {"-h", "--help"} & set(words):
        print(usage.of(command))
        return

    from bcdl.cli import arguments, compose

    line = arguments.parse(command, words)
    if line.show_config:
        print(compose.request(line).as_yaml(), end="")
    elif command in JOBS:
        from bcdl.cli.launch import launch

        launch(line)
    elif command == "papers":
        from bcdl.cli import papers

        papers.main(line)
    else:
        import_module(f"bcdl.cli.{command}").main(compose.request(line).config)


@contextmanager
def _stoppable() -> Iterator[None]:
    """Ctrl-C and SIGTERM both come out as a KeyboardInterrupt that holds the signal's number."""
    received = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt(number)

    previous = {n: signal.signal(n, interrupt) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except Exception as error:
        if received:  # a library that was interrupted may fail in its own clean-up
            raise KeyboardInterrupt(received[0]) from error
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _complain(message: str, error: BaseException) -> None:
    for part in (message, *getattr(error, "__notes__", ())):
        print(printable_lines(part), file=sys.stderr)
