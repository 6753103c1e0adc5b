import numpy as np

from glt_jax.alarms.level import LevelDetector, LevelRule, Trigger
from glt_jax.alarms.rule import AlarmInputs, AlarmRule

NAN, INF = np.nan, np.inf


def run_rule(rule, p_leak, level=0.0, background=0.0, trigger=0, lost_age=INF, is_muted=False):
    """Returns a digit for each step: 0 for off, or the `Trigger`."""
    columns = np.broadcast_arrays(
        np.array(p_leak, float), level, background, trigger, lost_age, is_muted
    )
    return "".join(map(str, rule(AlarmInputs(*columns))[0]))


def run_detector(maxima, is_muted=False, setpoint=NAN):
    """Two tiers, for two sensors whose ceiling is 1,000. It also checks one step at a time."""
    rule = LevelRule(durations=np.array([1, 3]), thresholds=np.array([100.0, 10.0]))
    detector = LevelDetector(rule, np.full(2, 1000.0), np.array([setpoint, NAN]))
    maxima = np.array(maxima, float).T
    is_muted = np.broadcast_to(np.array(is_muted).T, maxima.shape)
    counts = detector.make_initial_counts()
    triggers, _ = detector.detect(maxima, is_muted, counts)
    for index, expected in enumerate(triggers):
        (trigger,), counts = detector.detect(maxima[index, None], is_muted[index, None], counts)
        assert trigger == expected
    return "".join(map(str, triggers))


def test_delays_and_hysteresis():
    rule = AlarmRule(high=0.8, on_delay=2, low=0.3, off_delay=3)
    p_leak = [0.9, 0.7, 0.9, 0.9, 0.5, 0.5, 0.5, 0.1, 0.1, 0.4, 0, 0, 0]
    assert run_rule(rule, p_leak) == "0001111111110"


def test_steps_with_no_prediction_never_end_an_alarm():
    assert run_rule(AlarmRule(on_delay=1, off_delay=2), [1, 0, NAN, NAN, NAN, 0, 0]) == "1111110"


def test_a_steady_leak_stays_in_alarm_once_the_background_has_absorbed_it():
    rule = AlarmRule(on_delay=1, off_delay=2, margin=5.0)
    level, background = np.repeat([100.0, 1.0], [1000, 4]), np.repeat([0.0, 100.0], [128, 876])
    p_leak = np.repeat([1, 0], [128, 876])
    assert run_rule(rule, p_leak, level, background) == "1" * 1001 + "000"


def test_the_network_can_neither_delay_nor_end_a_level_alarm():
    rule = AlarmRule(on_delay=9, off_delay=2)
    triggers = [0, Trigger.LEVEL, Trigger.SETPOINT, Trigger.LEVEL, 0, 0]
    assert run_rule(rule, [0, NAN, 0, 0, 0, 0], trigger=triggers) == "024440"


def test_only_a_sensor_that_failed_during_this_alarm_holds_it():
    rule, p_leak = AlarmRule(on_delay=1, off_delay=2), [1, 1, 0, 0, 0]
    assert run_rule(rule, p_leak, lost_age=[INF, INF, 1, 2, 3]) == "11111"
    assert run_rule(rule, p_leak, lost_age=[50, 51, 52, 53, 54]) == "11100"


def test_muting_every_sensor_ends_the_alarm():
    assert run_rule(AlarmRule(on_delay=1), [1, NAN, 0], is_muted=[False, True, False]) == "100"


def test_each_tier_needs_its_own_number_of_consecutive_readings():
    assert run_detector([[20, 20, 5, 20, 20, 20, 5, 200, INF], [0] * 9]) == "000002023"


def test_gaps_and_other_sensors_do_not_interrupt_a_count():
    assert run_detector([[20, NAN, 20, NAN, 20, NAN, 5], [0, 0, 0, 0, 0, 0, 0]]) == "0000220"


def test_muting_a_sensor_resets_its_count():
    is_muted = [[False, False, False, True, False], [False] * 5]
    assert run_detector([[20, 20, 20, NAN, NAN], [0] * 5], is_muted) == "00200"


def test_a_setpoint_applies_to_its_own_sensor_at_once():
    assert run_detector([[4, 6, 4], [6, 0, 0]], setpoint=5) == "040"
