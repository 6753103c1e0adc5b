import fluids
import numpy as np
import pandas as pd
import pytest

from glt_jax import InputError
from glt_jax.config import DataConfig
from glt_jax.data.splits import split_chronologically
from glt_jax.datasets.simulator import simulate
from glt_jax.ingest.reading import read_training_data
from glt_jax.physics.pipe import compute_leak_rate, compute_pressure_drop
from glt_jax.physics.plume import compute_plume_excess
from glt_jax.physics.room import compute_room_excess
from tests.support import make_split_config


@pytest.mark.parametrize("diameter", [0.5, 1.0])
def test_the_orifice_matches_fluids(diameter):
    """API 520 sizes the hole that passes a given choked flow."""
    area = fluids.API520_A_g(
        m=compute_leak_rate(diameter) / 3600, T=297.65, Z=1, MW=16.043, k=1.31, P1=401_325, Kd=0.8
    )
    assert area == pytest.approx(np.pi * (diameter / 2000) ** 2, rel=2e-3)


def test_the_pressure_drop_matches_fluids():
    density, area = 2.602, np.pi * 0.0125**2
    loss = fluids.K_from_f(0.025, L=100, D=0.025)
    expected = fluids.dP_from_K(loss, density, V=60 * 0.6785 / 3600 / density / area)
    assert compute_pressure_drop(60, 0) == pytest.approx(expected, rel=2e-3)
    assert compute_pressure_drop(60, 0.387) - compute_pressure_drop(60, 0) == pytest.approx(
        96, rel=0.03
    )


def test_a_room_fills_with_a_ten_minute_time_constant():
    excess = compute_room_excess(np.full(50, 0.387), np.full(50, 6.0), 5 / 60)
    assert excess[-1] == pytest.approx(980, rel=0.01)  # 0.589 m3/h of methane in 600 m3/h of air
    assert excess[1] / excess[-1] == pytest.approx(1 - np.exp(-1))


def test_the_plume_conserves_mass_under_meander():
    assert compute_plume_excess(0.387, 2.0, 0.0) == pytest.approx(8.5, rel=0.01)
    angle = np.linspace(-2, 2, 4001)
    crosswind_integrals = [
        np.trapezoid(compute_plume_excess(1.0, 2.0, angle, meander), angle)
        for meander in (0.0, 0.3)
    ]
    assert crosswind_integrals[0] == pytest.approx(crosswind_integrals[1])


@pytest.mark.parametrize("site", ["enclosed", "outdoor"])
@pytest.mark.parametrize("samples", [5000, 20_000, 120_000])
def test_every_split_contains_every_class(site, samples):
    series = read_training_data(DataConfig(site=site, samples=samples, seed=samples))
    assert np.isfinite(series.values).all()
    for rows in split_chronologically(series, make_split_config(128)):
        assert len(set(series.labels[rows])) == 3


def test_normal_rows_have_spikes_and_other_channels_barely_correlate_with_labels():
    data = simulate()
    normal_rows = data[data.label.rolling(30).max() == 0]
    assert (normal_rows.concentration > 500).sum() > 100
    assert (
        data.drop(columns=["time", "concentration", "label"]).corrwith(data.label).abs().max() < 0.2
    )


@pytest.mark.parametrize(("name", "value"), [("site", "roof"), ("samples", 0), ("seed", -1)])
def test_an_invalid_argument_is_reported_with_its_value(name, value):
    with pytest.raises(InputError, match=f"^{name} must be .*, got {value!r}"):
        simulate(**{name: value})


def test_the_seed_determines_the_data():
    pd.testing.assert_frame_equal(simulate(samples=99, seed=1), simulate(samples=99, seed=1))
    assert not simulate(samples=99, seed=1).equals(simulate(samples=99, seed=2))
