import pytest

from kproxy.core.pacing import BURST, MAX_GAP, MIN_GAP, CpuBudget, LogLimiter, Pacer, RepairLimiter


def delays(pacer, count, *, quiet, duration=0.001):
    """The wait before each of `count` syncs, each wanted `quiet` seconds after the last ended."""
    now, waits = 0.0, []
    for _ in range(count):
        now += quiet
        waits.append(pacer.delay(now))
        now += waits[-1] + duration
        pacer.succeeded(now - duration, now)
    return waits


def test_a_change_after_a_quiet_spell_goes_at_once():
    assert delays(Pacer(0, 30), 50, quiet=0.1) == [0] * 50


@pytest.mark.parametrize(("duration", "gap"), [(0.001, MIN_GAP), (0.3, 0.3), (20, MAX_GAP)])
def test_under_churn_syncs_space_themselves_out(duration, gap):
    waits = delays(Pacer(0, 30), BURST + 5, quiet=0, duration=duration)
    assert waits == pytest.approx([0] * BURST + [gap] * 5)


def test_a_quiet_spell_ends_the_churn():
    pacer = Pacer(0, 30)
    delays(pacer, BURST + 5, quiet=0)
    assert pacer.delay(100) == 0
    pacer.succeeded(100, 100)
    assert pacer.delay(100) == 0


def test_a_minimum_period_runs_from_the_end_of_a_sync():
    assert delays(Pacer(2, 30), 3, quiet=0.5, duration=1) == [0, 1.5, 1.5]


def test_retries_back_off_until_one_succeeds_or_differs():
    pacer, waits = Pacer(0, max_retry=0.5), []
    for _ in range(5):
        pacer.failed(10, progressed=False)
        waits.append(pacer.delay(10))
    assert waits == [0.1, 0.2, 0.4, 0.5, 0.5]
    pacer.failed(10, progressed=True)
    assert pacer.delay(10) == 0
    pacer.failed(20, progressed=False)
    pacer.succeeded(30, 30)
    assert pacer.delay(30) == 0


def test_repairs_slow_down_in_a_fight_and_recover_after_it():
    limiter, waits = RepairLimiter(), []
    for _ in range(10):
        waits.append(limiter.delay(len(waits) + sum(waits)))
    assert waits == [0, 0, 0, 0.5, 1, 2, 4, 8, 10, 10]
    assert limiter.delay(len(waits) + sum(waits) + 2) == 0


def test_damage_that_is_found_again_while_its_repair_waits_counts_once():
    limiter = RepairLimiter()
    times = [0, 1, 2, 3, 3.1, 3.3, 4]
    assert list(map(limiter.delay, times)) == [0, 0, 0, 0.5, 0.4, 0.2, 1]


def test_a_flush_every_so_often_is_always_repaired_at_once():
    limiter = RepairLimiter()
    assert {limiter.delay(now) for now in range(0, 600, 3)} == {0}


def test_log_lines_are_limited_by_subject_and_in_all_and_the_rest_are_counted():
    limiter = LogLimiter(2)
    assert [limiter.admit(0, subject) for subject in "aabc"] == [
        *("", None, " (1 more not logged)", None),
    ]
    assert limiter.admit(59, "c") is None
    assert limiter.admit(60, "a") == " (2 more not logged)"


def test_a_cpu_budget_saves_up_and_its_debt_has_a_limit():
    budget = CpuBudget(0.1, max_rest=5)
    assert [budget.rest(100, cost) for cost in (0.5, 0.5, 0.25, 60)] == [0, 0, 2.5, 5]
    assert budget.rest(105, 0.125) == 1.25
