import numpy as np
import pytest

from glt_jax.alarms.grouping import EventState, group_alarms


@pytest.mark.parametrize(
    ("gap_minutes", "is_suspected", "second_id"),
    [(55, False, 1), (60, False, 2), (175, True, 1), (180, True, 2)],
)
def test_a_gap_ends_an_event_later_while_a_leak_is_suspected(gap_minutes, is_suspected, second_id):
    alarm = np.array([False, True, *[False] * (gap_minutes // 5), True])
    event_ids, _ = group_alarms(alarm, np.full(len(alarm), is_suspected), 5.0, EventState())
    assert event_ids[[0, 1, -1]].tolist() == [0, 1, second_id]


def test_single_steps_give_what_one_call_gives():
    alarm, is_suspected = np.random.default_rng(0).random((2, 300)) < [[0.1], [0.5]]
    expected, _ = group_alarms(alarm, is_suspected, 10.0, EventState())
    state, actual = EventState(), []
    for step in range(300):
        event_ids, state = group_alarms(alarm[[step]], is_suspected[[step]], 10.0, state)
        actual += event_ids.tolist()
    assert actual == expected.tolist() and max(actual) > 3
