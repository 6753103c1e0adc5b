import itertools
import json

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, precision_score

from glt_jax import GLTransLSTM, cli, load
from glt_jax.config import MODELS, Config, DataConfig
from glt_jax.data.series import WindowSet
from glt_jax.data.splits import make_blocked_folds, make_holdout_split, split_chronologically
from glt_jax.ingest.reading import read_series
from glt_jax.presets import load_config
from glt_jax.training import loop, windows
from glt_jax.training.preparation import prepare_training
from glt_jax.workflows import sklearn_baselines, study
from glt_jax.workflows.crossvalidation import crossvalidate
from glt_jax.workflows.paper.interventions import list_interventions, score_interventions
from glt_jax.workflows.paper.plan import Plan
from glt_jax.workflows.sklearn_baselines import predict_sklearn_baselines
from tests.support import (
    SELECTIVE_FORMS,
    TINY_FLAGS,
    make_random_inputs,
    make_tiny_config,
    make_tiny_model_config,
    perturb_params,
)

FIRST_END_INDEX = make_tiny_config().model.history - 1  # The first row with a full history.


@pytest.fixture(scope="module")
def series(frame):
    return read_series(frame, DataConfig())


@pytest.fixture(autouse=True)
def use_small_tree_ensembles(monkeypatch):
    monkeypatch.setattr(sklearn_baselines, "_LEAF_COUNTS", (7,))
    monkeypatch.setitem(sklearn_baselines._TREE_SETTINGS, "max_iter", 30)


def test_folds_test_every_row_once_and_their_subsets_share_no_row(series):
    config = make_tiny_config(model={"horizon": 3})
    folds = make_blocked_folds(series, config, 5)
    holdout = make_holdout_split(series, config, 0.3)
    test_indices = np.concatenate([fold.test for fold in folds])
    np.testing.assert_array_equal(test_indices, np.arange(FIRST_END_INDEX, 3000))
    np.testing.assert_array_equal(holdout.test, np.arange(2100, 3000))

    # A window depends on its history, on values forward-filled into it, and on its target.
    offsets = np.arange(-FIRST_END_INDEX - config.data.hold, config.model.horizon + 1)
    for split in [*folds, holdout]:
        row_sets = [set((end_indices[:, None] + offsets).ravel()) for end_indices in split]
        for rows, other_rows in itertools.combinations(row_sets, 2):
            assert rows.isdisjoint(other_rows)


def test_each_fold_of_the_metec_week_tests_one_day(metec):
    config = load_config("metec", {})
    week = read_series(metec / "week.csv", config.data)
    folds = make_blocked_folds(week, config, 7)
    test_days = [set(week.times[fold.test].astype("M8[D]")) for fold in folds]
    assert test_days == [{np.datetime64(f"2022-05-{day:02}")} for day in range(9, 16)]


def test_cache_decomposes_each_window_once_with_unchanged_results(model, series, monkeypatch):
    decompose_uncached = windows.decompose_windows
    decomposed_counts = []

    def decompose_and_count(model, series, end_indices):
        decomposed_counts.append(len(end_indices))
        return decompose_uncached(model, series, end_indices)

    monkeypatch.setattr(windows, "decompose_windows", decompose_and_count)
    cache = windows.DecompositionCache()
    for end_indices in (np.arange(100, 300), np.arange(250, 400), np.arange(120, 380)):
        expected = decompose_uncached(model, series, end_indices)
        np.testing.assert_array_equal(cache.get_components(model, series, end_indices), expected)
    assert decomposed_counts == [200, 100]


@pytest.mark.slow
def test_sklearn_baselines_are_not_fitted_on_the_test_set(frame, series):
    config = make_tiny_config()

    def predict_before_row_2900(series):
        split = split_chronologically(series, config)
        model, data = prepare_training(series, split, config)
        test_windows = WindowSet(series, split.test[split.test < 2900])
        return predict_sklearn_baselines(model, data, test_windows, windows.DecompositionCache())

    modified_frame = frame.copy()
    modified_frame.loc[2900:, "concentration"] *= 50
    modified_frame.loc[2700:, "label"] = 0
    expected = predict_before_row_2900(series)
    actual = predict_before_row_2900(read_series(modified_frame, DataConfig()))
    pd.testing.assert_frame_equal(actual, expected)
    assert f1_score(frame.label[expected.index], expected.trees_label, average="macro") > 0.8


def test_plan_counts_each_run_once(capsys):
    # 7 models, the printed form, 2 with the shortcut and 6 more ablations have 3 seeds. 7 models at
    # 2 other batch sizes and 7 sensitivity runs have 1.
    expected_count = (7 + 1 + 2 + 6) * 3 + 7 * 2 + 7
    assert cli.main(["reproduce", "--config=full", "--plan"]) == 0
    assert f"{expected_count} runs in all" in capsys.readouterr().out


def test_ablation_covers_every_combination_of_modules():
    plan = Plan.from_config(Config(), tables="9", seeds=1)
    models = [config.model.resolve_modules() for config in plan.unique_configs]
    combinations = {(model.paga, model.adaptive_window, model.ceemdan) for model in models}
    assert combinations == set(itertools.product([False, True], repeat=3))


def test_every_row_reads_as_many_steps_and_only_two_read_the_shortcut():
    rows = Plan.from_config(Config(), tables="models", seeds=1).tables["models"]
    models = {title: configs[0].model.resolve_modules() for title, configs in rows.items()}
    assert {model.steps for model in models.values()} == {32}
    titles = [title for title, model in models.items() if model.pyramid]
    assert titles == ["Shortcut alone", "GL-TransLSTM with the shortcut"]
    assert not load_config("paper", {}).model.pyramid


def test_each_intervention_changes_only_its_own_part():
    inputs = jax.device_get(make_random_inputs(batch=6))
    network = GLTransLSTM(
        make_tiny_model_config(lstm_layers=1, encoder_layers=1, **SELECTIVE_FORMS)
    )
    shapes = jax.eval_shape(network.init, jax.random.key(0), inputs)["params"]
    params = perturb_params(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes))
    changed = {item.title: item for item in list_interventions(params, inputs, has_pyramid=True)}
    apply = jax.jit(network.apply)

    def compute_outputs(title):
        return jax.device_get(apply({"params": changed[title].params}, changed[title].inputs))

    assert np.ptp(compute_outputs("none").gates[0], axis=(0, 1)).min() > 0.01
    assert np.ptp(compute_outputs("constant gate").gates[0], axis=(0, 1)).max() == 0
    np.testing.assert_allclose(compute_outputs("shortest window").window.length, 4)
    np.testing.assert_allclose(compute_outputs("longest window").window.length, 12)
    outputs = compute_outputs("no attention scores")
    window = outputs.window.weights / outputs.window.weights.sum(1, keepdims=True)
    np.testing.assert_allclose(outputs.attention[0][:, 1, 1, 3], window, atol=1e-6)
    components = changed["shuffled IMFs, with the same sum"].inputs.components
    np.testing.assert_allclose(components.sum(1), inputs.components.sum(1), atol=1e-5)
    assert np.abs(components - inputs.components).mean() > 0.5


def test_no_intervention_scores_as_the_run_does(run, model, series):
    test_set = WindowSet(series, split_chronologically(series, model.config).test)
    scores = score_interventions(model, test_set)
    expected = json.loads((run / "metrics.json").read_text())["test"]["model"]
    assert scores["none"]["f1"] == pytest.approx(expected["f1"])
    assert scores["none"]["mae"] == pytest.approx(expected["mae"], rel=1e-4)
    assert scores["shuffled shortcut"]["f1"] < expected["f1"]


@pytest.mark.slow
def test_crossvalidation_pools_its_folds_and_resumes(csv, frame, tmp_path, monkeypatch):
    config = make_tiny_config(data={"path": str(csv)})
    markdown = crossvalidate(config, tmp_path, folds=3, seeds=2)
    methods = json.loads((tmp_path / "scores.json").read_text())["methods"]
    true_labels = frame.label[FIRST_END_INDEX:]
    is_leak = true_labels > 0
    leak_count = (is_leak & ~is_leak.shift(fill_value=False)).sum()
    assert len(methods["GL-TransLSTM"]) == 2
    for seed, scores in enumerate(methods["GL-TransLSTM"]):
        blocks = []
        for fold_index, directory in enumerate(sorted(tmp_path.glob(f"runs/*seed{seed}*"))):
            start = 1000 * fold_index
            blocks.append(load(directory).predict(frame)[start : start + 1000])
        predicted_labels = pd.concat(blocks)[FIRST_END_INDEX:].label
        expected_f1 = f1_score(true_labels, predicted_labels, average="macro")
        assert scores["f1"] == pytest.approx(expected_f1)
        assert scores["events"]["leaks"] == leak_count
    expected_mae = frame.concentration[FIRST_END_INDEX:].diff().abs().mean()
    assert methods["persistence"][0]["mae"] == pytest.approx(expected_mae)

    # A second call must fit nothing, so calling either of these would raise a TypeError.
    monkeypatch.setattr(loop, "fit_model", None)
    monkeypatch.setattr(study, "predict_sklearn_baselines", None)
    assert crossvalidate(config, tmp_path, folds=3, seeds=2) == markdown


@pytest.mark.slow
def test_reproduce_trains_and_scores_all_seven_models(csv, frame, series, tmp_path):
    arguments = [
        "reproduce",
        "--config=full",
        *TINY_FLAGS,
        f"--config.data.path={csv}",
        "--seeds=1",
        f"--workdir={tmp_path}",
        "--tables=7,8,interventions,figures",
    ]
    assert cli.main(arguments) == 0
    table = pd.read_csv(tmp_path / "table8.csv", index_col="method")
    end_indices = split_chronologically(series, make_tiny_config()).test
    models = [load(directory) for directory in tmp_path.glob("runs/*")]
    paper_models = [model for model in models if not model.config.model.pyramid]
    assert len(paper_models) == 7
    for model in paper_models:
        title = MODELS[model.config.model.name]
        predictions = model.predict(frame).loc[end_indices]
        errors = frame.concentration.shift(-1)[end_indices] - predictions.forecast
        assert table.MAE[title] == pytest.approx(errors.abs().mean(), rel=1e-4)
        assert precision_score(frame.label[end_indices] > 0, predictions.label > 0) > 0.8
    assert {"persistence", "ridge on 20 lags", "boosted trees"} < set(table.index)
    interventions = pd.read_csv(tmp_path / "interventions.csv", index_col="method")
    expected_mae = pytest.approx(table.MAE["GL-TransLSTM"], rel=1e-4)
    assert interventions["MAE without the shortcut"]["none"] == expected_mae
    figure_names = {path.stem for path in tmp_path.glob("*.png")}
    assert figure_names == {"convergence", "confusion", "forecast", "tsne"}
