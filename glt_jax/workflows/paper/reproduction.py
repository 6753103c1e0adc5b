"""Trains the runs of a plan, and writes the paper's tables and figures."""

import functools
from pathlib import Path

import numpy as np

from glt_jax.config import Config
from glt_jax.data.series import WindowSet
from glt_jax.data.splits import Split, split_chronologically
from glt_jax.errors import InputError
from glt_jax.evaluation.metrics import LEAK_CLASSES, NORMAL_CLASS, compute_detection_scores
from glt_jax.evaluation.results import MethodScores
from glt_jax.inference import model_file
from glt_jax.ingest.reading import read_training_data
from glt_jax.reporting.columns import CLASS_COLUMNS, FORECAST_COLUMNS, ScoreRow, select_scores
from glt_jax.reporting.tables import SeedTable
from glt_jax.workflows.paper.figures import write_figures
from glt_jax.workflows.paper.interventions import score_interventions
from glt_jax.workflows.paper.plan import Plan
from glt_jax.workflows.study import Run, Study, SubsetName, score_baselines
from glt_jax.workflows.train import check_and_log_dataset

_TABLE_TITLES = {
    "models": "The seven models and the simple baselines, on the test set",
    "5": "Table 5: precision, recall and F1 for each class, on the test set",
    "6": "Table 6: forecasts on the training set",
    "7": "Table 7: forecasts on the validation set",
    "8": "Table 8: forecasts on the test set",
    "9": "Table 9: ablation of the modules, on the test set",
    "10": "Table 10: sensitivity, on the test set",
    "interventions": "Interventions on the trained GL-TransLSTM, on the test set",
}
_INTERVENTION_COLUMNS = {"F1": "f1", "leak F1": "leak_f1", "MAE": "mae"}
_FORECAST_TABLE_SUBSETS: dict[str, SubsetName] = {"6": "train", "7": "validation", "8": "test"}
_TABLES_WITHOUT_BASELINES = ("9", "10")


def reproduce(plan: Plan, workdir: Path | None = None) -> str:
    """Trains the plan's runs, and writes each table as soon as its runs have finished.

    Args:
        plan: The tables and their runs.
        workdir: The output directory. The default is ``runs/reproduction-<hash>``.

    Returns:
        The tables as Markdown.

    Raises:
        InputError: If the plan includes Table 5 and the data has no labels.
    """
    series = read_training_data(plan.config.data)
    if "5" in plan.tables and not series.classes:
        raise InputError(
            "Table 5 needs labels, and the data has none. Omit it: "
            "--tables=models,6,7,8,9,10,interventions,figures"
        )
    split = split_chronologically(series, plan.config)
    check_and_log_dataset(series, split)
    study = Study(plan.config, series, split, workdir, "reproduction", len(plan.unique_configs))
    note = study.format_note(plan.seed_count)

    @functools.cache
    def train_once(config: Config) -> Run:
        return study.train_run(config.model.name, config, split)

    tables = []
    for name, configs_by_title in plan.tables.items():
        runs_by_title = {
            title: [train_once(config) for config in configs]
            for title, configs in configs_by_title.items()
        }
        if name == "figures":
            write_figures(study, runs_by_title)
            continue
        if name == "interventions":
            table = _build_intervention_table(study, runs_by_title)
        else:
            table = _build_table(name, study, split, runs_by_title)
        file_stem = f"table{name}" if name.isdecimal() else name
        table.write_files(study.workdir / file_stem, note)
        tables.append(table)
    return study.format_results(tables, note)


def _build_table(
    name: str, study: Study, split: Split, runs_by_title: dict[str, list[Run]]
) -> SeedTable:
    subset = _FORECAST_TABLE_SUBSETS.get(name, "test")
    scores_by_method = {
        title: [_score_run(study, run, subset) for run in runs]
        for title, runs in runs_by_title.items()
    }
    if name not in _TABLES_WITHOUT_BASELINES:
        # One cached file of predictions on all three subsets serves every table.
        all_indices = np.concatenate([split.train, split.validation, split.test])
        predictions = study.predict_baselines(split, all_indices)
        first_run = next(iter(runs_by_title.values()))[0]
        evaluation = study.evaluate_run(first_run, subset).join_predictions(predictions)
        for title, scores in score_baselines(evaluation).items():
            scores_by_method[title] = [scores]
    rows_by_method = {
        title: [_build_row(name, scores) for scores in seed_scores]
        for title, seed_scores in scores_by_method.items()
    }
    return SeedTable(_TABLE_TITLES[name], rows_by_method)


def _build_intervention_table(study: Study, runs_by_title: dict[str, list[Run]]) -> SeedTable:
    """Returns a row for each intervention, and a group of columns for each title."""
    rows_by_intervention: dict[str, list[ScoreRow]] = {}
    for title, runs in runs_by_title.items():
        columns = {f"{heading} {title}": key for heading, key in _INTERVENTION_COLUMNS.items()}
        for seed_index, run in enumerate(runs):
            test_set = WindowSet(study.series, run.split.test)
            scores_by_name = score_interventions(model_file.load(run.directory), test_set)
            for name, scores in scores_by_name.items():
                seed_rows = rows_by_intervention.setdefault(name, [{} for _ in runs])
                seed_rows[seed_index] |= select_scores(scores, columns)
    return SeedTable(_TABLE_TITLES["interventions"], rows_by_intervention)


def _score_run(study: Study, run: Run, subset: SubsetName) -> MethodScores:
    if subset == "test":
        return run.metrics["test"]["model"]
    return {**study.evaluate_run(run, subset).score_forecasts("forecast")}


def _build_row(table_name: str, scores: MethodScores) -> ScoreRow:
    if table_name == "5":
        return _build_per_class_row(scores)
    if table_name in _FORECAST_TABLE_SUBSETS:
        return select_scores(scores, FORECAST_COLUMNS)
    return select_scores(scores, CLASS_COLUMNS | FORECAST_COLUMNS)


def _build_per_class_row(scores: MethodScores) -> ScoreRow:
    """Returns the scores of normal and leak, then of each leak size if there are several."""
    if "confusion" not in scores:
        return {}
    confusion = np.array(scores["confusion"]["true_by_predicted"])
    scores_by_group = {
        "normal": compute_detection_scores(confusion, NORMAL_CLASS),
        "leak": compute_detection_scores(confusion, LEAK_CLASSES),
    }
    leak_names = scores["confusion"]["classes"][LEAK_CLASSES]
    if len(leak_names) > 1:
        for name, class_scores in scores["by_class"].items():
            if name in leak_names:
                scores_by_group[f"class {name}"] = class_scores
    row: ScoreRow = {}
    for group, group_scores in scores_by_group.items():
        row[f"{group} P"] = group_scores["precision"]
        row[f"{group} R"] = group_scores["recall"]
        row[f"{group} F1"] = group_scores["f1"]
    return row
