"""Progress is a bar on a terminal, and whole lines in a log."""

import io
import re
import sys

import pytest

from bcdl import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def shown(monkeypatch):
    def run(stream):
        monkeypatch.setattr(sys, "stderr", stream)
        with progress.progress(None, "Rounding", 4) as bar:
            bar.mininterval, bar.miniters = 0, 1
            for _ in range(3):
                bar.update()
        return stream.getvalue()

    return run


@pytest.mark.parametrize("stream", [io.StringIO, Terminal])
def test_quick_work_is_silent(shown, stream):
    assert shown(stream()) == ""


def test_a_log_gets_whole_lines_with_the_time_left(shown, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_A_LINE", 0)
    text = shown(io.StringIO())
    assert re.fullmatch(r"(Rounding: +\d+% \d/4 \[\d\d:\d\d<\d\d:\d\d,[^\r\n\x1b]*\n){3}", text)


def test_a_terminal_gets_a_bar_that_is_drawn_over(shown, monkeypatch):
    monkeypatch.setattr(progress, "_BAR_AFTER_SECONDS", 0)
    text = shown(Terminal())
    assert re.search(r"\rRounding: +75%\|.*\| 3/4 \[\d\d:\d\d<\d\d:\d\d", text)
    assert "\n" not in text
