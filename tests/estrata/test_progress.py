import os
import pty
import sys
import threading
import time

import pytest
from rich.console import Console

from estrata import progress


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(progress, "_IN_A_LOG", (0.02, 0.02))
    monkeypatch.setattr(progress, "_ON_A_TERMINAL", (0.02, 0.02))


def work_until_shown_twice():
    looks = []
    with progress.Progress("Reading", 400, looks.append) as shown:
        shown.advance(3000, 100)
        deadline = time.monotonic() + 30
        while len(looks) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)


def test_the_time_left_follows_from_the_share_done():
    assert progress.describe(3000, 0.25, 30) == " 25%  3,000 rows  100 rows/s  1:30 left"
    assert progress.describe(3000, None, 30) == "3,000 rows  100 rows/s"


def test_a_log_gets_plain_lines_on_standard_error(capsys):
    with progress.shown():
        work_until_shown_twice()
    out, err = capsys.readouterr()
    assert not out and "\x1b" not in err
    assert err.splitlines()[-1].startswith("Reading   25%  3,000 rows")


def test_a_terminal_gets_one_line_that_is_rewritten(monkeypatch):
    reader, writer = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with open(writer, "w") as terminal, monkeypatch.context() as patch, progress.shown():
        patch.setattr(sys, "stderr", terminal)
        work_until_shown_twice()
        text = os.read(reader, 1 << 16).decode()
    os.close(reader)
    assert "3,000 rows" in text and "\r\x1b[2K" in text


def test_a_library_call_and_a_short_run_show_nothing(capsys, monkeypatch):
    with progress.Progress("Reading"):
        time.sleep(0.1)
    monkeypatch.setattr(progress, "_IN_A_LOG", (60, 60))
    with progress.shown(), progress.Progress("Reading"):
        pass
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("is_shown_early", [False, True])
def test_a_log_gets_the_last_status_once(capsys, monkeypatch, is_shown_early):
    monkeypatch.setattr(progress, "_IN_A_LOG", (0.01 if is_shown_early else 60, 0.01))
    polled = threading.Event()
    with progress.display(lambda: polled.set() or ("done", 1.0), Console(), keep_last=True):
        if is_shown_early:
            polled.wait(30)
    assert capsys.readouterr().out == "done\n"
