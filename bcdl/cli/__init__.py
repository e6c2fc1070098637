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
from bcdl.errors import require, suggest
from bcdl.runs.config.schema import JOBS, KEYS
from bcdl.runs.terminal import describe, has_remedy, printable_lines


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command line and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A log should keep up with its job, and no class name should end one.
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    try:
        with _stoppable():
            _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except BrokenPipeError:  # the reader, `head` for one, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if not has_remedy(error):
            raise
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
    from bcdl.runs.config.configs import as_yaml

    line = arguments.parse(command, words)
    if line.show_config:
        print(as_yaml(compose.config(line), KEYS[command]), end="")
    elif command in (*JOBS, "papers"):
        from bcdl.runs.commands.execute import led

        module = import_module(f"bcdl.cli.{'launch' if command in JOBS else command}")
        led(lambda: module.main(line))
    else:
        import_module(f"bcdl.cli.{command}").main(compose.config(line))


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
