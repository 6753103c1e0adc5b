"""The data set summary, the target leakage check and the CSV writer."""

import io

import numpy as np
import pandas as pd
import pytest

from glt_jax import InputError
from glt_jax.config import DataConfig
from glt_jax.data.leakage import check_target_leakage
from glt_jax.data.splits import split_chronologically
from glt_jax.data.summary import format_dataset_summary
from glt_jax.data.writing import write_csv
from glt_jax.ingest.reading import read_series
from tests.support import make_split_config


def test_summary_lists_rows_missing_values_and_events():
    label = np.zeros(1000, int)
    label[100:120] = label[300:320] = label[910:920] = 1
    label[950:960] = 2
    concentration = np.arange(1000.0).astype(object)
    concentration[[5, 6]] = "Bad Input"
    concentration[9] = -9999
    times = pd.date_range("2024-01-01", periods=1000, freq="min")
    data = pd.DataFrame(
        {"time": times, "concentration": concentration, "pressure": 1.0, "label": label}
    )
    series = read_series(data.drop(index=50), DataConfig())
    split = split_chronologically(series, make_split_config(history=20))
    assert format_dataset_summary(series, split).splitlines() == [
        "Read 1,000 rows, 2024-01-01T00:00:00 to 2024-01-01T16:39:00, every 1min.",
        "  concentration  concentration; 4 missing: 2 Bad Input, 1 -9999, 1 no row",
        "  pressure       controls; 1 missing: 1 no row",
        "  train            680 windows; events by class 0: 3, 1: 2, 2: 0",
        "  validation        99 windows; events by class 0: 1, 1: 0, 2: 0",
        "  test              99 windows; events by class 0: 3, 1: 1, 2: 1",
        "Class '1' is absent from validation. The scores there do not measure it.",
        "Class '2' is absent from train and validation. The model cannot learn it, and any test "
        "row of it counts as an error.",
    ]


def test_an_input_that_reproduces_the_label_is_reported(frame):
    train_indices = np.arange(2000)
    config = DataConfig(covariates="flow")
    assert check_target_leakage(read_series(frame, config), train_indices) == []

    with_separable_flow = read_series(frame.assign(flow=frame.label + frame.flow / 1000), config)
    (message,) = check_target_leakage(with_separable_flow, train_indices)
    assert "'flow' reproduces the label" in message

    with_label_copy = read_series(frame.assign(valve=frame.label == 0), DataConfig())
    with pytest.raises(InputError, match="'valve' reproduces the label"):
        check_target_leakage(with_label_copy, train_indices)


def test_csv_escapes_spreadsheet_formulas():
    names = ["=1+1", "@SUM(A1)", "-1", "+leak", 'a,"b"', "leak"]
    file = io.BytesIO()
    write_csv(pd.DataFrame({"label": names}), file)
    written = pd.read_csv(io.BytesIO(file.getvalue())).label.tolist()
    assert written == ["'=1+1", "'@SUM(A1)", "-1", "'+leak", 'a,"b"', "leak"]
