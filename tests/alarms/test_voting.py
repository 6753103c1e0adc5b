import numpy as np
import pytest
from sklearn.metrics import f1_score

from glt_jax.alarms.voting import vote_alarm_classes


def digits(text):
    return np.array([-1 if c == "-" else int(c) for c in text])


LABELS, ALARM = digits("2012221-01211"), digits("0111111110111") > 0


def test_an_alarm_takes_its_commonest_leak_label_and_the_next_starts_afresh():
    # The newer label wins a tie.
    assert vote_alarm_classes(LABELS, ALARM, [])[0].tolist() == digits("0012222220211").tolist()


@pytest.mark.parametrize("cut", range(1, len(LABELS)))
def test_a_stream_cut_anywhere_gives_the_same(cut):
    before, votes = vote_alarm_classes(LABELS[:cut], ALARM[:cut], [])
    after, _ = vote_alarm_classes(LABELS[cut:], ALARM[cut:], votes)
    assert [*before, *after] == vote_alarm_classes(LABELS, ALARM, [])[0].tolist()


def test_a_leak_that_grows_is_followed_within_one_half_life_however_long_it_was_small():
    classes, _ = vote_alarm_classes(np.repeat([1, 2], [5000, 100]), np.ones(5100, bool), [])
    assert (classes == 2).argmax() - 5000 in (63, 64)


def test_the_score_is_that_of_the_predicted_table(model, frame):
    table = model.predict(frame)
    assert table.alarm_class[table.alarm == 0].isna().all()
    voted_labels = table.label.where(
        (table.label == 0) | table.alarm_class.isna(), table.alarm_class
    )
    assert (voted_labels != table.label).any()
    expected = f1_score(frame.label[table.index], voted_labels.astype(int), average="macro")
    assert model.evaluate(frame)["model"]["f1_with_alarm_class"] == pytest.approx(expected)
