"""Over-range readings, quality codes, units and labels."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from glt_jax import InputError, load, read
from glt_jax.config import DataConfig
from glt_jax.data.roles import Roles
from glt_jax.ingest.reading import read_series


def make_frame(**columns):
    frame = pd.DataFrame(columns)
    return frame.assign(time=pd.date_range("2024-01-01", periods=len(frame), freq="min"))


def read_for_model(frame, model_unit, channel="concentration", **settings):
    return read_series(frame, DataConfig(**settings), Roles((channel,)), 60 * 10**6, model_unit)


@pytest.mark.parametrize(
    ("cell", "expected_value"),
    [*((text, np.nan) for text in ("OVER", "OL", "Over Range", "inf", "+++", np.inf)), (">50", 50)],
)
def test_over_range_gas_reading_has_an_infinite_maximum(cell, expected_value):
    frame = make_frame(concentration=[2.0, cell, 3.0], pressure=[1.0, 1.0, cell])
    series = read_series(frame, DataConfig(hold=0))
    assert_array_equal(series.maxima[:, 0], [2, np.inf, 3])
    assert_array_equal(series.values, [[2, 1], [expected_value, 1], [3, expected_value]])


@pytest.mark.parametrize(
    ("qualities", "expected_maxima"),
    [
        ([192, 193, 195, 216, 194, 86, 0, 64, 24], [5, 5, 5, 5, np.inf, np.inf, *[np.nan] * 3]),
        ([0, 0x00960000, 0x600, 0x40940600, 0x808C0000], [5, 5, np.inf, np.inf, np.nan]),
        (["GoodLocalOverride", "Good [Limit High]", "Uncertain", ""], [5, np.inf, np.nan, 5]),
    ],
    ids=["OPC DA", "OPC UA", "names"],
)
def test_quality_follows_opc(qualities, expected_maxima):
    series = read_series(make_frame(quality=qualities, concentration=5.0), DataConfig(hold=0))
    assert_array_equal(series.maxima[:, 0], expected_maxima)
    assert_array_equal(series.values[:, 0], np.minimum(expected_maxima, 5))


def test_quality_of_zero_and_one_requires_the_good_setting():
    frame = make_frame(quality=[1, 0], concentration=5.0)
    with pytest.raises(InputError, match=r"data\.good"):
        read(frame)
    assert_array_equal(read(frame, good="1").concentration, [5, np.nan])


@pytest.mark.parametrize(
    "names", [("Concentration.Q", "q_pressure"), ("q1", "q2"), ("q", "q")], ids=str
)
def test_quality_column_flags_only_its_channel(names):
    frame = make_frame(concentration=5.0, a=["Good", "Bad"], pressure=7.0, b=["Bad", "Good"])
    actual = read(frame.rename(columns=dict(zip("ab", names, strict=True))), quality="*q*")
    assert_array_equal(actual[["concentration", "pressure"]], [[5, np.nan], [np.nan, 7]])


@pytest.mark.parametrize(
    ("column", "cell", "settings"),
    [
        ("concentration", 500, {}),
        ("concentration (ppb)", 500_000, {}),
        ("concentration [nmol/mol]", 500_000, {}),
        ("concentration_vol%", 0.05, {}),
        ("concentration", "0.05 %", {}),
        ("concentration (ppm)", 500_000, {"unit": "ppb"}),
        ("concentration, %LEL", 1, {"lel": 5.0}),
        ("concentration (mg/m³)", 328, {"molar_mass": 16.04}),  # NIOSH: 1 ppm is 0.656 mg/m3.
    ],
)
def test_stated_unit_is_converted_to_the_models(column, cell, settings):
    series = read_for_model(make_frame(**{column: [cell]}), "ppm", **settings)
    assert series.unit == "ppm"
    assert_allclose([series.values[0, 0], series.maxima[0, 0]], 500, rtol=1e-3)


@pytest.mark.parametrize(("unit", "setting"), [("%LEL", "lel"), ("mg/m3", "molar_mass")])
def test_conversion_that_depends_on_the_gas_requires_a_setting(unit, setting):
    with pytest.raises(InputError, match=rf"data\.{setting}"):
        read_for_model(make_frame(concentration=[1.0]), "ppm", unit=unit)


def test_model_without_a_unit_uses_that_of_its_column_name():
    series = read_for_model(make_frame(ch4_ppb=[2000.0]), "", channel="ch4_ppm")
    assert (series.unit, series.values[0, 0]) == ("ppm", 2.0)


def test_unit_row_applies_to_the_rows_below_it(tmp_path):
    header = "time,concentration\n"
    (tmp_path / "a.csv").write_text(
        f"{header},ppm\n2024-01-01 00:00,2\n{header},ppb\n2024-01-01 00:01,3000\n"
    )
    frame = read(tmp_path / "a.csv")
    assert frame.concentration.tolist() == [2, 3]
    assert frame.attrs == {"unit": "ppm", "skipped_lines": {"header": 2, "units": 2}}


def test_cells_in_units_that_cannot_be_converted_are_refused():
    with pytest.raises(InputError, match="mixes the units kpa, pa"):
        read(make_frame(concentration=2.0, pressure=["999 Pa", "1.01 kPa"]))


def test_historian_states_are_not_classes():
    labels = ["None", "Shutdown", "Comm Fail", "Scan Off", "leak"]
    series = read_series(make_frame(label=labels, concentration=2.0), DataConfig())
    assert series.classes == ("None", "leak")
    assert series.labels.tolist() == [0, -1, -1, -1, 1]


def test_format_1_model_reads_with_the_current_fill_values_and_joins_files():
    config = load(Path(__file__).parents[1] / "format_1/run").resolve_config({}).data
    series = read_series(make_frame(concentration=[2.0, -7999]), config)
    assert series.missing_counts["concentration"] == {"-7999": 1}
    assert config.recordings == "join"
