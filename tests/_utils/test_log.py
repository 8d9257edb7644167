import logging
import math
import sys

from truecounts._utils import log, logger, track_progress


def test_messages_are_printed_only_without_root_handler(monkeypatch, capsys):
    logger.info("with root handler")
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    logger.info("without root handler")
    assert capsys.readouterr().err == "without root handler\n"


def test_progress_bar_is_shown_in_terminal_after_delay(monkeypatch, capsys):
    monkeypatch.setattr(log, "_PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert list(track_progress(range(3), "Working")) == [0, 1, 2]
    assert "Working" in capsys.readouterr().err


def test_progress_bar_is_not_created_before_delay(monkeypatch):
    monkeypatch.setattr(log, "_PROGRESS_DELAY_SECONDS", math.inf)
    monkeypatch.setattr(log, "tqdm", None)
    assert list(track_progress(iter(range(3)), "Working")) == [0, 1, 2]
