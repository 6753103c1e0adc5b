"""Blocked, purged cross-validation of the model and the simple baselines."""

from pathlib import Path

from glt_jax.config import MODELS, Config
from glt_jax.data.splits import Split, make_blocked_folds, make_holdout_split
from glt_jax.evaluation.results import MethodScores
from glt_jax.evaluation.scoring import EvaluationTable
from glt_jax.files import write_json
from glt_jax.ingest.reading import read_training_data
from glt_jax.reporting.columns import (
    ALARM_CLASS_COLUMNS,
    CLASS_COLUMNS,
    EVENT_COLUMNS,
    FORECAST_COLUMNS,
    INTERVAL_COLUMNS,
    select_scores,
)
from glt_jax.reporting.tables import SeedTable
from glt_jax.workflows.study import Study, score_baselines
from glt_jax.workflows.train import check_and_log_dataset, describe_data

_COLUMNS_BY_TABLE = {
    "classes": CLASS_COLUMNS | ALARM_CLASS_COLUMNS,
    "forecasts": FORECAST_COLUMNS | INTERVAL_COLUMNS,
    "events": EVENT_COLUMNS,
}


def crossvalidate(
    config: Config,
    workdir: Path | None = None,
    folds: int = 7,
    holdout: float | None = None,
    seeds: int = 3,
) -> str:
    """Trains on each fold, scores each seed's pooled test predictions and writes the results.

    Args:
        config: The settings of every run. Seeds count up from ``config.seed``.
        workdir: The output directory. The default is ``runs/crossvalidation-<hash>``.
        folds: The number of test blocks.
        holdout: If given, the only test block is this last fraction of the rows.
        seeds: The number of runs on each fold.

    Returns:
        The score tables as Markdown.
    """
    series = read_training_data(config.data)
    if holdout is None:
        splits = make_blocked_folds(series, config, folds)
    else:
        splits = [make_holdout_split(series, config, holdout)]
    check_and_log_dataset(series, splits[0])
    study = Study(config, series, splits[0], workdir, "crossvalidation", len(splits) * seeds)
    evaluations = _fit_folds(study, splits, seeds)
    scores_by_method = _score_methods(MODELS[config.model.name], evaluations)
    return _report_scores(study, scores_by_method, evaluations, len(splits))


def _fit_folds(study: Study, splits: list[Split], seed_count: int) -> list[EvaluationTable]:
    """Returns each seed's pooled test predictions. The first also has the baselines' columns."""
    blocks_by_seed: list[list[EvaluationTable]] = [[] for _ in range(seed_count)]
    for fold_number, split in enumerate(splits, 1):
        for seed_offset, blocks in enumerate(blocks_by_seed):
            config = study.config.changed({"seed": study.config.seed + seed_offset})
            run = study.train_run(f"fold{fold_number}", config, split)
            block = study.evaluate_run(run)
            if seed_offset == 0:
                block = block.join_predictions(study.predict_baselines(split, split.test))
            blocks.append(block)
    return [EvaluationTable.from_blocks(blocks, study.series) for blocks in blocks_by_seed]


def _score_methods(
    model_title: str, evaluations: list[EvaluationTable]
) -> dict[str, list[MethodScores]]:
    """Returns the scores of each seed, by method title. A baseline has one seed."""
    model_scores = [evaluation.compute_scores()["model"] for evaluation in evaluations]
    scores_by_method = {model_title: model_scores}
    for title, scores in score_baselines(evaluations[0]).items():
        scores_by_method[title] = [scores]
    return scores_by_method


def _report_scores(
    study: Study,
    scores_by_method: dict[str, list[MethodScores]],
    evaluations: list[EvaluationTable],
    fold_count: int,
) -> str:
    """Writes ``scores.json`` and the tables, and returns the tables as Markdown."""
    window_count = len(evaluations[0].scored_rows)
    results = {
        **describe_data(study.config),
        "windows": window_count,
        "folds": fold_count,
        "methods": scores_by_method,
    }
    write_json(study.workdir / "scores.json", results)

    study_note = study.format_note(seed_count=len(evaluations))
    note = f"{window_count:,} test windows in {fold_count} block(s). {study_note}"
    table_names = list(_COLUMNS_BY_TABLE) if evaluations[0].has_labels else ["forecasts"]
    tables = []
    for name in table_names:
        rows_by_method = {
            title: [select_scores(scores, _COLUMNS_BY_TABLE[name]) for scores in seed_scores]
            for title, seed_scores in scores_by_method.items()
        }
        table = SeedTable(name.capitalize(), rows_by_method)
        table.write_files(study.workdir / name, note)
        tables.append(table)
    return study.format_results(tables, note)
