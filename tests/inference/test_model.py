import dataclasses
import json

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import f1_score

from glt_jax import InputError, load
from glt_jax.ops.backend import CPU, force_backend
from tests.support import WARM_UP_STEPS


@pytest.fixture(scope="module")
def predicted(model, frame):
    return model.predict(frame)


@pytest.fixture(scope="module")
def buffers(model, frame):
    values = model.fitted.scaling.centre(frame[list(model.roles.channels)].to_numpy())
    return np.array([values[end - WARM_UP_STEPS : end + 1] for end in range(100, 140)])


def test_the_prediction_table_has_the_documented_columns(predicted, frame):
    classes = ["p_class_0", "p_class_1", "p_class_2"]
    forecasts = ["forecast", "forecast_low", "forecast_high"]
    assert list(predicted) == [
        "time",
        "status",
        *forecasts,
        "p_leak",
        "label",
        *classes,
        "alarm",
        "alarm_class",
        "faults",
        "alarm_rule",
        "event_id",
    ]
    assert predicted.time.tolist() == frame.time.tolist()
    assert predicted.status.tolist() == ["warming_up"] * WARM_UP_STEPS + ["ok"] * 2977
    assert predicted[[*forecasts, *classes, "alarm"]].notna().all(axis=None)
    assert predicted.alarm_rule.notna().tolist() == predicted.alarm.eq(1).tolist()
    assert_allclose(predicted.p_leak, 1 - predicted.p_class_0, atol=1e-6)
    assert predicted.label.tolist() == predicted[classes].to_numpy().argmax(1).tolist()


@pytest.mark.parametrize("last_index", [10, WARM_UP_STEPS, 700, 1501])
def test_no_later_row_changes_a_prediction(model, frame, predicted, last_index):
    changed = frame.copy()
    changed.loc[last_index + 1 :, ["concentration", "pressure", "temperature", "valve"]] *= -1000
    for data in (changed, frame[: last_index + 1]):
        pd.testing.assert_frame_equal(
            model.predict(data)[: last_index + 1], predicted[: last_index + 1], check_exact=True
        )


def test_one_history_covers_every_feature(model, frame, predicted):
    later = model.predict(frame[1000:])[WARM_UP_STEPS:]
    assert_array_equal(later.forecast, predicted.forecast[1023:])


def test_a_window_alone_equals_the_same_window_in_a_batch(model, buffers, predicted):
    run, together = model.pipeline, model.pipeline.compute_components(model.fitted, buffers)
    for index, window in enumerate(buffers[:, None]):
        assert_array_equal(run.compute_components(model.fitted, window)[0], together[index])
        forecast, probabilities, *_ = run(model.params, model.fitted, window)
        row = predicted.iloc[100 + index]
        assert_allclose(probabilities[0], row.filter(like="p_class").astype(float), atol=1e-5)
        assert_allclose(forecast[0] + model.fitted.scaling.offset[0], row.forecast, rtol=1e-4)


def test_untrained_heads_forecast_persistence_in_the_users_units(model, frame):
    zeroed = {name: 0 * model.params[name] for name in ("forecast_kernel", "forecast_bias")}
    forecast = dataclasses.replace(model, params=model.params | zeroed).predict(frame).forecast
    assert_allclose(forecast[WARM_UP_STEPS:], frame.concentration[WARM_UP_STEPS:], rtol=1e-5)


def test_the_pyemd_back_end_gives_the_same_components(model, buffers, float64):
    settings = dataclasses.replace(model.config.ceemdan, backend="pyemd")
    slow = dataclasses.replace(model, config=dataclasses.replace(model.config, ceemdan=settings))
    # Rounded readings have ties, which rounding errors break differently on each side.
    buffers = buffers + np.random.default_rng(0).normal(0, 1e-3, buffers.shape)
    fitted = model.fitted._replace(modes=model.fitted.modes.astype(float))
    actual, expected = (m.pipeline.compute_components(fitted, buffers) for m in (model, slow))
    assert_allclose(actual, expected, atol=1e-8)


def test_a_short_gap_is_filled_and_a_long_one_is_named(model, frame):
    table = model.predict(frame.drop(index=[100, *range(500, 530)]))
    status = table.status
    assert table.forecast.isna().tolist() == status.eq("missing_data").tolist()
    assert status[WARM_UP_STEPS:510].eq("ok").all()
    assert status[510:554].tolist() == ["missing_data"] * 20 + ["warming_up"] * WARM_UP_STEPS + [
        "ok"
    ]


def test_all_181_windows_are_scored_whatever_the_block_size(model, frame, predicted):
    scores = model.evaluate(frame[:181])
    assert scores["windows"] == np.sum(scores["model"]["confusion"]["true_by_predicted"]) == 181
    truth, gas = frame.label[:181], frame.concentration
    assert scores["model"]["f1"] == pytest.approx(
        f1_score(truth, predicted.label[:181], average="macro")
    )
    assert scores["model"]["mae"] == pytest.approx(
        (gas.shift(-1) - predicted.forecast)[:180].abs().mean()
    )
    assert scores["persistence"]["mae"] == pytest.approx(gas.diff()[:181].abs().mean())
    with force_backend(dataclasses.replace(CPU, inference_block_sizes=(48,))):
        again = model.evaluate(frame[:181])["model"]
    assert again["f1"] == scores["model"]["f1"]
    assert again["mse"] == pytest.approx(scores["model"]["mse"], rel=1e-5)


def test_a_very_large_leak_is_a_leak(model, frame):
    huge = frame.assign(concentration=frame.concentration * np.where(frame.label == 2, 100, 1))
    is_large_leak = (frame.label == 2) & (frame.index > WARM_UP_STEPS)
    assert (model.predict(huge).p_leak[is_large_leak] > 0.5).mean() > 0.95


def test_another_season_is_not_another_unit(model, frame):
    summer = frame.assign(ambient_temperature=frame.ambient_temperature + 90)
    assert (model.predict(summer).status[WARM_UP_STEPS:] == "ok").all()


def test_missing_values_are_reported(model, frame, caplog):
    with caplog.at_level("INFO", "glt_jax"):
        model.predict(frame.assign(pressure=frame.pressure.mask(frame.index == 9, -9999)))
    assert caplog.messages == ["pressure: 1 missing: 1 -9999"]


def test_a_missing_channel_is_named(model, frame):
    with pytest.raises(InputError, match="needs the columns 'pressure'"):
        model.predict(frame.drop(columns="pressure"))


def test_a_damaged_or_newer_model_file_is_refused(run, model, tmp_path):
    content, path = (run / "model.npz").read_bytes(), tmp_path / "model.npz"
    flipped = bytearray(content)
    flipped[content.index(model.params["lstms"]["kernel_1"].tobytes()) + 40] ^= 1
    for damaged in (b"", b"not a model", content[: len(content) // 2], flipped):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            load(path)

    with np.load(run / "model.npz", allow_pickle=False) as archive:
        arrays = dict(archive)
    description = json.loads(arrays["description"].tobytes()) | {"format_version": 99}
    np.savez(
        path, **arrays | {"description": np.frombuffer(json.dumps(description).encode(), "u1")}
    )
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        load(path)


def test_the_pure_function_needs_no_python_at_run_time(model, buffers):
    text = jax.jit(model.pipeline).lower(model.params, model.fitted, buffers).as_text()
    assert "callback" not in text
