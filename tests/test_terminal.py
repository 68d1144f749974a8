"""Progress where there is no terminal, as in a job's log."""

from itertools import count

from chestlab import terminal


def test_a_log_gets_the_time_left_now_and_then_and_a_quick_step_nothing(monkeypatch, capsys):
    for seconds_an_item, lines in [
        (0.1, []),
        (10, ["30%, about 70 s left", "60%, about 40 s left", "90%, about 10 s left"]),
    ]:
        monkeypatch.setattr(terminal, "monotonic", count(0, seconds_an_item).__next__)
        assert list(terminal.progress(iter(range(10)), "Features", 10)) == list(range(10))
        assert capsys.readouterr().err.splitlines() == [f"Features: {line}" for line in lines]


def test_a_long_wait_is_given_in_minutes_or_hours():
    assert [terminal.time_left(60, 1, steps) for steps in (5, 150)] == ["about 5 min left", "about 2.5 h left"]
