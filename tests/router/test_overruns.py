import pytest

from pdserve.router.nodes.overruns import Overruns


def test_the_overrun_is_a_stream_s_gap_less_its_step_s_planned_time():
    overruns = Overruns()
    for step in range(101):
        overruns.note_arrival(step * 0.02 + (0.007 if step == 50 else 0), attempt=7, planned_s=0.02)
    assert overruns.usual_worst_s == pytest.approx(0.007)


def test_the_pause_between_two_streams_is_no_overrun():
    overruns = Overruns()
    for step in range(400):
        overruns.note_arrival(step * 0.02 + step // 10, attempt=1 + step // 10, planned_s=0.02)
    assert overruns.usual_worst_s == pytest.approx(0, abs=1e-9)


def test_one_stall_is_passed_over_and_a_bad_spell_is_forgotten():
    overruns = Overruns()
    for step in range(3200):
        overruns.add(0.5 if step == 3000 else 0.001)
    assert overruns.usual_worst_s == 0.001
    for step in range(400):
        overruns.add(0.001 if step % 50 else 0.009)
    assert overruns.usual_worst_s == 0.009
    for _ in range(3200):
        overruns.add(0.001)
    assert overruns.usual_worst_s == 0.001
