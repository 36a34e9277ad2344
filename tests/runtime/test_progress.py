import io
import threading

import pytest

from ooc_boost.api.context import open_context
from ooc_boost.kernels.cache import report_cache_miss
from ooc_boost.runtime.progress import Reporter


class Terminal(io.StringIO):
    def isatty(self):
        return True


def capture_output(monkeypatch, stream, *, quiet=False):
    monkeypatch.setattr("sys.stderr", stream)
    reporter = Reporter(quiet=quiet)
    with reporter.track_progress("Training", 10, "round", 4) as advance:
        advance(5, "auc 0.9")
        reporter.log_info("A message.")
    return stream.getvalue()


def test_a_terminal_gets_a_bar_and_no_thread_stays(monkeypatch):
    n_threads = threading.active_count()
    output = capture_output(monkeypatch, Terminal())
    assert "\rA message.\n" in output
    assert "5/10" in output
    assert threading.active_count() <= n_threads


def test_a_file_gets_a_periodic_log_line(monkeypatch):
    assert capture_output(monkeypatch, io.StringIO()) == "A message.\n"
    monkeypatch.setattr("ooc_boost.runtime.progress._LOG_INTERVAL_SECONDS", 0)
    assert capture_output(monkeypatch, io.StringIO()) == "Training: round 5 of 10 auc 0.9\nA message.\n"


def test_quiet_is_silent(monkeypatch):
    assert capture_output(monkeypatch, Terminal(), quiet=True) == ""


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(
    ("stream_type", "is_shown"), [(Terminal, True), (Notebook, True), (io.StringIO, False)]
)
def test_by_default_only_interactive_users_see_long_steps(monkeypatch, stream_type, is_shown):
    assert capture_output(monkeypatch, stream_type(), quiet=None) == ""
    monkeypatch.setattr("ooc_boost.runtime.progress._BAR_DELAY_SECONDS", 0)
    monkeypatch.setattr("ooc_boost.runtime.progress._LOG_INTERVAL_SECONDS", 0)
    output = capture_output(monkeypatch, stream_type(), quiet=None)
    assert ("Training" in output, "A message" in output) == (is_shown, False)


@pytest.mark.parametrize(
    ("stream_type", "quiet", "expected_count"),
    [(Terminal, None, 1), (Terminal, True, 0), (io.StringIO, None, 0), (io.StringIO, False, 1)],
)
def test_compilation_is_reported_once(monkeypatch, stream_type, quiet, expected_count):
    monkeypatch.setattr("sys.stderr", stream := stream_type())
    with open_context({}, None, quiet):
        report_cache_miss()
        report_cache_miss()
    assert stream.getvalue().count("Compiling") == expected_count


@pytest.mark.parametrize(("width", "has_first_score"), [(80, False), (140, True)])
def test_a_narrow_bar_keeps_the_last_score(monkeypatch, width, has_first_score):
    monkeypatch.setattr("tqdm.std._screen_shape_wrapper", lambda: lambda _: (width, 24))
    monkeypatch.setattr("sys.stderr", stream := Terminal())
    reporter = Reporter(quiet=False)
    with reporter.track_progress("Training", 1000, "round") as advance:
        advance(500, "my set-logloss 1.2e-05 my set-auc nan validation_1-auc 0.912345")
        reporter.log_info("This redraws the bar.")
    assert "validation_1-auc 0.912345]" in stream.getvalue()
    assert ("my set-logloss 1.2e-05" in stream.getvalue()) == has_first_score
