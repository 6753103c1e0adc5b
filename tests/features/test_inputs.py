"""The scaling and the network inputs, against values computed by hand or in NumPy loops."""

import math
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from glt_jax.config import Config
from glt_jax.data.roles import Roles
from glt_jax.features.inputs import (
    build_network_inputs,
    compute_volatility,
    compute_window_components,
)
from glt_jax.features.scaling import Scaling, fit_scaling

pytestmark = pytest.mark.usefixtures("float64")

HISTORY, STEPS = 24, 4
WINDOW_SETTINGS = {"history": HISTORY, "window_min": 1, "window": 2, "window_max": STEPS}
CONFIG = Config.from_dict({"model": WINDOW_SETTINGS | {"ceemdan": False}, "ceemdan": {"buffer": 8}})
ROLES = Roles(
    concentration=("north", "south"),
    controls=("pressure", "bearing"),
    ambient=("air",),
    valve=("valve",),
    direction=("bearing",),
    wind=("wind",),
)
NORTH, SOUTH, PRESSURE, BEARING, AIR, VALVE, WIND = range(7)
SCALING = Scaling(
    offset=np.array([10.0, 10, 300, 0, 12, 0, 4]),
    gain=np.array([1, 1, 0.5, 1, 0.25, 1, 2]),
    change_gain=np.array([1, 1, 3, 0.1, 1, 1, 1]),
    level=np.array(2.0),
    noise=np.array(0.5),
    jump=np.array(0.25),
    positions=np.array([[0.0, 20], [0, -20]]),
)


@pytest.fixture
def buffer():
    """Centred readings, ``[history, channels]``, with a few missing values."""
    values = np.random.default_rng(0).normal(size=(HISTORY, 7))
    values[:, BEARING] = np.linspace(0, 700, HISTORY) % 360
    values[-5:, BEARING] = [340, 350, 10, 5, 355]
    values[:, VALVE] = 0
    values[-2:, VALVE] = 1
    values[-4:, :2] = [[1, 2], [4, 3], [np.nan, -1], [6, 0]]
    values[-3, PRESSURE] = values[3, WIND] = np.nan
    return values


def build_inputs(buffer, noise=None):
    """Returns the inputs of one buffer, without the batch axis."""

    @jax.jit
    def build_batch(buffers):
        components = jnp.zeros((1, 2, STEPS))
        return build_network_inputs(buffers, components, SCALING, ROLES, CONFIG, noise)

    return jax.tree.map(lambda x: np.asarray(x)[0], build_batch(buffer[None]))


def compute_expected_peak(buffer):
    return np.array([math.asinh(np.nanmax(row[:2]) / 2) for row in buffer])


def compute_expected_volatility(peak):
    changes = [abs(peak[step] - peak[step - 1]) for step in range(HISTORY - 16, HISTORY)]
    return np.mean(changes) + 0.1 * 0.5 / 2 / math.cosh(peak[-1])


def compute_expected_levels(buffer):
    """Returns ``[history, 12]``: six gas features, then six of the other channels."""
    sensors = buffer[:, :2]
    peak = compute_expected_peak(buffer)
    rows = []
    for step, row in enumerate(np.nan_to_num(buffer)):
        excess = sensors[step] - np.nanmin(sensors, axis=0)
        pulse = sensors[step] - np.nanmin(sensors[max(step - 7, 0) : step + 1], axis=0)
        roughness = abs(sensors[step] - 2 * sensors[max(step - 1, 0)] + sensors[max(step - 2, 0)])
        pooled = [np.nanmax(excess), np.nanmax(pulse), np.nanmax(roughness)]
        pooled += [np.nanmean(excess), np.nanmean(roughness)]
        relative_wind = math.hypot((row[WIND] + 4) / 4, 0.3)
        rows.append(
            [
                peak[step] / 2,
                *(math.asinh(value * relative_wind / (4 * 0.5)) / 2 - 1 for value in pooled),
                math.asinh(0.5 * row[PRESSURE]),
                math.sin(math.radians(row[BEARING])),
                math.cos(math.radians(row[BEARING])),
                math.asinh(0.25 * row[AIR]),
                math.asinh(row[VALVE]),
                math.asinh(2 * row[WIND]),
            ]
        )
    return np.array(rows)


def compute_expected_forecasts(buffer):
    peak = compute_expected_peak(buffer)
    volatility = compute_expected_volatility(peak)
    ages = range(HISTORY - 1, -1, -1)
    kernels = [[math.exp(-age / tau) for age in ages] for tau in (2, 4, 8, 16, 48)]
    for bandwidth, tau in ((6, 40), (15, 20), (15, 80)):
        kernel = []
        for age, bearing in zip(ages, buffer[:, BEARING], strict=True):
            angle = math.remainder(bearing - buffer[-1, BEARING], 360)
            weight = math.exp(-age / tau) / (1 + (angle / bandwidth) ** 2) ** 2
            kernel.append(weight if age > 0 else 0)
        kernels.append(kernel)
    forecasts = list(peak[-5:-1])
    forecasts += [np.average(peak, weights=kernel) for kernel in kernels]
    forecasts += [math.asinh(np.average(np.sinh(peak), weights=kernel)) for kernel in kernels]
    changes = [math.asinh((forecast - peak[-1]) / volatility) for forecast in forecasts]
    return [*changes, math.log(volatility) / 2 + 1]


def test_decompress_inverts_compress():
    # asinh(3 / 4) = ln(2), and asinh(-4 / 3) = -ln(3).
    concentration = np.array([10, 11.5, 10 - 8 / 3])
    compressed = np.log([1, 2, 1 / 3])
    assert_allclose(SCALING.compress(concentration), compressed)
    assert_allclose(SCALING.decompress(compressed), concentration)
    assert_allclose(jax.jit(SCALING.decompress_centred)(compressed), [0, 1.5, -8 / 3])


def test_fit_scaling_matches_a_worked_example():
    values = np.array([[9, 5, 350], [8, 5, 10], [10, 7, 20], [12, 9, 350], [18, 3, 0], [11, 5, 0]])
    roles = Roles(concentration=("gas",), controls=("pressure",), direction=("bearing",))
    series = SimpleNamespace(roles=roles, values=values.astype(float), peak=values[:, 0])
    scaling = fit_scaling(series, np.arange(1, 6), jump_quantile=1.0, positions=None)
    # The lower quartile of the gas is 10. Its non-zero absolute deviations are 2, 2, 8 and 1, and
    # its absolute changes 1, 2, 2, 6 and 7. The bearing's wrapped changes are 20, 10, -30 and 10.
    expected = Scaling(
        offset=np.array([10.0, 5, 0]),
        gain=np.array([1 / 4, 1 / 4, 1 / 40]),
        change_gain=np.array([1 / 4, 1 / 4, 1 / 30]),
        level=np.array(2.0),
        noise=np.array(2.0),
        jump=np.array(math.asinh(4) - math.asinh(0.5)),
        positions=np.zeros((0, 1)),
    )
    chex.assert_trees_all_close(scaling, expected)


def test_volatility_is_the_mean_of_the_last_16_changes_plus_a_floor():
    alternating = np.tile([0.5, 0.0], HISTORY // 2)
    alternating[: HISTORY - 17] = 100  # Older than the 16 changes.
    volatility = compute_volatility(jnp.array([alternating, np.zeros(HISTORY)]), SCALING)
    assert_allclose(volatility, [0.5 + 0.025, 0.025])


def test_without_ceemdan_the_only_component_is_the_compressed_peak(buffer):
    components = compute_window_components(jnp.array([buffer]), SCALING, None, ROLES, CONFIG)
    assert_allclose(components, np.arcsinh([[[1, 2, -0.5, 3]]]))


def test_the_gate_and_rule_inputs_match_a_worked_example(buffer):
    inputs = build_inputs(buffer)
    pressure = buffer[-5:, PRESSURE]
    # A change to or from a missing value is 0, and the bearing's changes wrap at north.
    pressure_changes = np.array([pressure[1] - pressure[0], 0, 0, pressure[4] - pressure[3]])
    assert_allclose(inputs.control_changes[:, 0], np.arcsinh(3 * pressure_changes))
    assert_allclose(inputs.control_changes[:, 1], np.arcsinh([1, 2, -0.5, -1]))
    assert_array_equal(inputs.valve_changes, [0, 0, 1, 0])
    assert_allclose(inputs.rise, (math.asinh(3) + math.asinh(0.5)) / 0.25)
    assert_allclose(inputs.ambient, buffer[-1, AIR] + 12)
    assert_array_equal(inputs.positions, [[0, -20], [0, 20], [0, -20], [0, 20]])


def test_a_missing_temperature_becomes_the_cold_threshold(buffer):
    buffer[-1, AIR] = np.nan
    assert build_inputs(buffer).ambient == CONFIG.model.cold_threshold


def test_covariates_match_a_numpy_loop(buffer):
    peak = compute_expected_peak(buffer)
    peak_changes = np.arcsinh(np.diff(peak)[-STEPS:] / compute_expected_volatility(peak))
    levels = compute_expected_levels(buffer)[-STEPS:]
    expected = np.column_stack([levels, peak_changes, [0, 0, 1, 0]])
    assert_allclose(build_inputs(buffer).covariates, expected, atol=1e-12)


def test_the_pyramid_matches_a_numpy_loop(buffer):
    levels = compute_expected_levels(buffer)
    expected = []
    for span in (24, 12, 6, 3, 1, 1):
        expected += [*levels[-span:, :6].mean(0), *levels[-span:, :6].max(0)]
    for span in (24, 6, 1):
        expected += list(levels[-span:, 6:].mean(0))
    expected += compute_expected_forecasts(buffer)
    assert_allclose(build_inputs(buffer).pyramid, expected, atol=1e-12)


def test_noise_offsets_only_the_residue_the_levels_and_the_pooled_summaries(buffer):
    noisy = build_inputs(buffer, noise=lambda count: 1.0 + jnp.arange(count)[None])
    differences = jax.tree.map(np.subtract, noisy, build_inputs(buffer))
    # One offset for the residue, 12 for the levels and 90 for the summaries.
    expected = jax.tree.map(np.zeros_like, differences)
    expected.components[-1] = 1
    expected.covariates[:, :12] = np.arange(2, 14)
    expected.pyramid[:90] = np.arange(14, 104)
    chex.assert_trees_all_close(differences, expected, atol=1e-12)
