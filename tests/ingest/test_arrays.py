import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from glt_jax import InputError, read, train
from tests.support import make_tiny_config


@pytest.fixture(scope="module")
def columns(frame):
    """The columns of `frame` as NumPy arrays, with timestamps that have no time zone."""
    naive_frame = frame.assign(time=frame.time.dt.tz_localize(None))
    return {name: column.to_numpy() for name, column in naive_frame.items()}


def test_named_arrays_are_read_as_their_data_frame(columns):
    frame = pd.DataFrame(columns)
    for arrays in (columns, frame.to_records(index=False)):
        pd.testing.assert_frame_equal(read(arrays), read(frame))


@pytest.mark.parametrize(
    "array",
    [
        np.array([2.0, np.nan, 3.5]),
        np.array([[2.0], [np.nan], [3.5]], np.float32),
        np.array([2.0, np.nan, 3.5], ">f8"),
        np.ma.masked_equal([2.0, 7.0, 3.5], 7.0),
    ],
)
def test_an_array_without_names_is_the_concentration_at_consecutive_steps(array):
    table = read(array, step="2min", concentration="methane")
    np.testing.assert_array_equal(table.methane, [2, np.nan, 3.5])
    assert table.time.tolist() == [pd.Timestamp(f"1970-01-01T00:0{m}Z") for m in (0, 2, 4)]


def test_a_jax_array_is_read():
    assert read(jnp.arange(3.0), step="1s").concentration.tolist() == [0, 1, 2]


def test_training_on_arrays_is_the_run_of_the_same_data(columns, run):
    directory, metrics = train(make_tiny_config(), run, data=columns)
    assert directory == run and metrics["best_epoch"] >= 1


def test_a_model_takes_its_channels_in_order_at_its_own_step(model, frame):
    rows = frame[:200]
    actual = model.predict(rows[list(model.roles.channels)].to_numpy())
    expected = model.predict(rows)
    pd.testing.assert_frame_equal(actual.drop(columns="time"), expected.drop(columns="time"))
    with pytest.raises(InputError, match=rf"\[rows, {len(model.roles.channels)}\].*got \(200,\)"):
        model.predict(rows.concentration.to_numpy())


def test_named_arrays_are_evaluated_without_timestamps(model, frame):
    rows = frame[:400]
    arrays = {name: column.to_numpy() for name, column in rows.drop(columns="time").items()}
    assert model.evaluate(arrays) == model.evaluate(rows)


@pytest.mark.parametrize(
    ("arrays", "step", "message"),
    [
        (np.ones(9), "", "set data.step"),
        (np.ones((9, 2)), "1s", r"got \(9, 2\)\. Name the columns"),
        (np.array(1.0), "1s", r"got \(\)"),
        ({}, "1s", "one shape"),
        ({"concentration": np.ones(9), "label": np.ones(8)}, "1s", r"'label': \(8,\)"),
        ({"concentration": np.ones((9, 2))}, "1s", r"'concentration': \(9, 2\)"),
        ({"concentration": np.ones(9), "t": np.arange(9).astype("M8[s]")}, "1s", "data.time"),
    ],
)
def test_ambiguous_arrays_are_rejected(arrays, step, message):
    with pytest.raises(InputError, match=message):
        read(arrays, step=step)
