import jax
import numpy as np
import pytest

from glt_jax import InputError, build_dataset
from tests.support import WARM_UP_STEPS, make_tiny_config


@pytest.fixture(scope="module")
def dataset(frame):
    return build_dataset(make_tiny_config(), data=frame)


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_the_targets_are_the_next_concentration_and_the_label(dataset, frame):
    for examples in (dataset.train, dataset.validation, dataset.test):
        rows = examples.row_indices
        forecast = dataset.compute_forecast(examples, examples.change)
        np.testing.assert_allclose(forecast, frame.concentration[rows + 1], rtol=1e-5)
        labels = np.array(dataset.classes, int)[examples.labels]
        np.testing.assert_array_equal(labels, frame.label[rows])
    with pytest.raises(ValueError, match="change must have the shape"):
        dataset.compute_forecast(dataset.test, dataset.test.change[:, None])


def test_a_trained_network_gives_its_models_forecasts_from_the_inputs(dataset, model, frame):
    batch = jax.tree.map(lambda array: array[:8], dataset.test)
    outputs = jax.jit(model.pipeline.network.apply)({"params": model.params}, batch.inputs)
    expected = model.predict(frame).forecast[batch.row_indices]
    np.testing.assert_allclose(dataset.compute_forecast(batch, outputs.change), expected, rtol=1e-4)


def test_the_step_targets_are_the_next_concentrations(frame):
    model_settings = {"forecast_steps": 3, "name": "bpnn"}  # It compiles fastest.
    config = make_tiny_config(model=model_settings, data={"label": ""})
    dataset = build_dataset(config, data=frame[:220])
    examples = dataset.read_examples(frame[:100])
    assert examples.has_step_target.sum(1)[-4:].tolist() == [3, 2, 1, 0]
    forecasts = dataset.compute_forecast(examples, examples.step_changes)[:-3]
    expected = frame.concentration.to_numpy()[examples.row_indices[:-3, None] + [1, 2, 3]]
    np.testing.assert_allclose(forecasts, expected, rtol=1e-5)


def test_a_long_horizon_alone_has_no_step_targets(frame):
    config = make_tiny_config(model={"horizon": 3, "name": "bpnn"}, data={"label": ""})
    dataset = build_dataset(config, data=frame[:220])
    examples = dataset.train
    assert examples.step_changes is None
    expected = frame.concentration.to_numpy()[examples.row_indices + 3]
    forecasts = dataset.compute_forecast(examples, examples.change)
    np.testing.assert_allclose(forecasts, expected, rtol=1e-4)


def test_later_rows_change_no_training_example(dataset, frame):
    changed_frame = frame.copy()
    changed_frame.loc[2100:, ["concentration", "temperature", "pressure"]] *= 50
    changed = build_dataset(make_tiny_config(), data=changed_frame)
    assert_trees_equal(changed.train, dataset.train)
    assert (changed.test.inputs.components.sum(1) != dataset.test.inputs.components.sum(1)).all()


def test_other_data_gets_the_training_rows_scaling(dataset, frame):
    start = dataset.test.row_indices[0] - WARM_UP_STEPS
    rows = frame[start:].assign(label="unknown")
    rows.loc[len(frame) - 1, "concentration"] = np.nan
    examples = dataset.read_examples(rows)
    assert_trees_equal(jax.tree.map(lambda array: array[:-1], examples.inputs), dataset.test.inputs)
    assert set(examples.labels) == {-1}
    assert examples.forecast_weight[:-2].all() and not examples.forecast_weight[-2:].any()
    with pytest.raises(InputError, match=r"model\.history=24 .* at most 10"):
        dataset.read_examples(frame[:10])
