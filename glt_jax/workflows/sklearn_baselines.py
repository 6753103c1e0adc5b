"""Ridge regression and boosted trees, tuned on the network's inputs."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

import jax
import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from glt_jax.data.series import WindowSet
from glt_jax.evaluation.metrics import compute_confusion_matrix, compute_macro_f1
from glt_jax.inference.model import Model
from glt_jax.inference.pipeline import Pipeline
from glt_jax.ops.backend import get_core_count
from glt_jax.training.preparation import TrainingData
from glt_jax.training.step import Windows
from glt_jax.training.validation import subsample_evenly
from glt_jax.training.windows import DecompositionCache, build_windows

_LAG_COUNT = 20
_RECENT_STEP_COUNT = 3
_MAX_FITTED_WINDOWS = 40_000
_BIN_COUNT = 255
_LEAF_COUNTS = (7, 31)
_TREE_SETTINGS = {
    "max_iter": 150,
    "learning_rate": 0.07,
    "max_features": 0.3,
    "early_stopping": False,
    "random_state": 0,
}

type _Estimator = HistGradientBoostingClassifier | HistGradientBoostingRegressor
# Maps features to the predictions after each boosting round, like an estimator's `staged_predict`.
type _StagedPredictor = Callable[[np.ndarray], Iterator[np.ndarray]]

_build_inputs = jax.jit(Pipeline.build_inputs, static_argnums=0)


class _Examples(NamedTuple):
    """A set of windows as arrays for scikit-learn.

    Attributes:
        windows: The network's targets, weights and labels.
        lags: Peak concentrations in the data's unit, newest first, ``[windows, lags]``.
        features: The network's inputs, flattened, ``[windows, features]``.
        target: The future peak concentration, or NaN if it was not observed, ``[windows]``.
    """

    windows: Windows
    lags: np.ndarray
    features: np.ndarray
    target: np.ndarray

    @classmethod
    def from_window_set(
        cls, model: Model, window_set: WindowSet, cache: DecompositionCache
    ) -> Self:
        series = window_set.series
        end_indices = window_set.end_indices
        pipeline = model.pipeline
        windows = build_windows(model, series, end_indices, cache)

        def build_features(buffers: np.ndarray, components: np.ndarray) -> np.ndarray:
            inputs = jax.device_get(_build_inputs(pipeline, model.fitted, buffers, components))
            # Each sequence is [windows, steps, channels].
            sequences = inputs.components.swapaxes(1, 2), inputs.covariates, inputs.control_changes
            recent_steps = [
                sequence[:, -_RECENT_STEP_COUNT:].reshape(len(sequence), -1)
                for sequence in sequences
                if sequence is not None
            ]
            return np.hstack([inputs.components.sum(1), *recent_steps, inputs.pyramid])

        lag_count = min(_LAG_COUNT, model.config.model.history)
        return cls(
            windows=windows,
            lags=series.peak[end_indices[:, None] - np.arange(lag_count)],
            features=pipeline.map_windows(
                build_features, windows.values, end_indices, windows.components
            ),
            target=series.compute_target(model.config.model.horizon)[end_indices],
        )

    @property
    def newest_peak(self) -> np.ndarray:
        return self.lags[:, 0]

    @property
    def target_change(self) -> np.ndarray:
        return self.target - self.newest_peak

    def quantise_features(self, bin_edges: np.ndarray) -> Self:
        """Replaces each feature by its bin index. ``bin_edges`` is ``[features, edges]``."""
        columns = [
            np.searchsorted(edges, column)
            for edges, column in zip(bin_edges, self.features.T, strict=True)
        ]
        return self._replace(features=np.column_stack(columns))


def predict_sklearn_baselines(
    model: Model, data: TrainingData, test_windows: WindowSet, cache: DecompositionCache
) -> pd.DataFrame:
    """Fits ridge regression and boosted trees, and predicts on ``test_windows``.

    Args:
        model: Supplies the settings, scaling and classes. Its weights are not used.
        data: The training and validation windows.
        test_windows: The windows to predict on.
        cache: The decompositions, shared with the networks' runs.

    Returns:
        A table indexed by ``test_windows.end_indices``. ``ridge_lags``, ``ridge_inputs`` and
        ``trees_forecast`` are forecasts in the data's unit. If the model has classes, the integer
        column ``trees_label`` has class indices.
    """
    train = _Examples.from_window_set(model, _subsample_windows(data.train), cache)
    validation = _Examples.from_window_set(model, _subsample_windows(data.validation), cache)
    test = _Examples.from_window_set(model, test_windows, cache)
    predictions = {
        "ridge_lags": _forecast_with_ridge(train, validation, test, _get_lags),
        "ridge_inputs": _forecast_with_ridge(train, validation, test, _stack_lags_and_features),
    }

    # The estimators bin their inputs themselves, but very slowly when rows have weights.
    bin_edges = np.quantile(train.features, np.linspace(0, 1, _BIN_COUNT - 1), axis=0).T
    train = train.quantise_features(bin_edges)
    validation = validation.quantise_features(bin_edges)
    test = test.quantise_features(bin_edges)
    with threadpool_limits(1, "openmp"):
        predictions["trees_forecast"] = _forecast_with_trees(train, validation, test, model)
        if model.classes:
            class_count = len(model.classes)
            predictions["trees_label"] = _classify_with_trees(train, validation, test, class_count)
    return pd.DataFrame(predictions, index=test_windows.end_indices)


def _subsample_windows(windows: WindowSet) -> WindowSet:
    return WindowSet(windows.series, subsample_evenly(windows.end_indices, _MAX_FITTED_WINDOWS))


def _get_lags(examples: _Examples) -> np.ndarray:
    return examples.lags


def _stack_lags_and_features(examples: _Examples) -> np.ndarray:
    return np.c_[examples.lags, examples.features]


def _forecast_with_ridge(
    train: _Examples,
    validation: _Examples,
    test: _Examples,
    get_regressors: Callable[[_Examples], np.ndarray],
) -> np.ndarray:
    """Leave-one-out error selects the penalty, so the fit also uses the validation windows."""
    regressors = np.vstack([get_regressors(train), get_regressors(validation)]).astype(float)
    change = np.concatenate([train.target_change, validation.target_change])
    has_target = ~np.isnan(change)
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-1, 5, 13)))
    ridge.fit(regressors[has_target], change[has_target])
    return test.newest_peak + ridge.predict(get_regressors(test))


def _forecast_with_trees(
    train: _Examples, validation: _Examples, test: _Examples, model: Model
) -> np.ndarray:
    """Fits trees that minimise the network's forecast loss, and forecasts on ``test``."""
    loss_type = model.config.train.forecast_loss
    scaling = model.fitted.scaling
    has_target = ~np.isnan(train.target)
    if loss_type == "squared":  # The change is in the data's unit.
        targets = train.target_change[has_target]
        weights = None
    else:  # The change is of the compressed peak, in multiples of the volatility.
        targets = train.windows.change[has_target]
        weights = train.windows.forecast_weight[has_target]

    def convert_to_forecast(examples: _Examples, change: np.ndarray) -> np.ndarray:
        if loss_type == "squared":
            return np.asarray(examples.newest_peak + change)
        compressed = scaling.compress(examples.newest_peak) + change * examples.windows.volatility
        return scaling.decompress(compressed)

    def compute_validation_loss(change: np.ndarray) -> float:
        errors = np.abs(convert_to_forecast(validation, change) - validation.target)
        return float(np.nansum(errors**2 if loss_type == "squared" else errors))

    estimators = [
        HistGradientBoostingRegressor(
            f"{loss_type}_error", max_leaf_nodes=leaf_count, **_TREE_SETTINGS
        )
        for leaf_count in _LEAF_COUNTS
    ]
    _fit_in_parallel(estimators, train.features[has_target], targets, weights)
    predictors = [estimator.staged_predict for estimator in estimators]
    change = _predict_at_best_stage(predictors, validation, test, compute_validation_loss)
    return convert_to_forecast(test, change)


def _classify_with_trees(
    train: _Examples, validation: _Examples, test: _Examples, class_count: int
) -> np.ndarray:
    """Selects trees by validation macro-F1 minus cross-entropy, and classifies ``test``."""
    is_labelled = train.windows.labels >= 0
    # The estimators' outputs index `training_classes`, which may be a subset of the classes.
    training_classes, targets = np.unique(train.windows.labels[is_labelled], return_inverse=True)
    is_scored = np.isin(validation.windows.labels, training_classes)
    true_labels = np.searchsorted(training_classes, validation.windows.labels[is_scored])

    def compute_validation_loss(probabilities: np.ndarray) -> float:
        probabilities = probabilities[is_scored]
        true_probabilities = probabilities[np.arange(len(true_labels)), true_labels]
        cross_entropy = -np.log(true_probabilities.clip(1e-7)).sum() / max(len(true_labels), 1)
        confusion = compute_confusion_matrix(true_labels, probabilities.argmax(1), class_count)
        return float(cross_entropy - compute_macro_f1(confusion))

    estimators = [
        HistGradientBoostingClassifier(
            max_leaf_nodes=leaf_count, class_weight=class_weight, **_TREE_SETTINGS
        )
        for leaf_count, class_weight in itertools.product(_LEAF_COUNTS, (None, "balanced"))
    ]
    _fit_in_parallel(estimators, train.features[is_labelled], targets)
    predictors = [estimator.staged_predict_proba for estimator in estimators]
    probabilities = _predict_at_best_stage(predictors, validation, test, compute_validation_loss)
    return training_classes[probabilities.argmax(1)]


def _fit_in_parallel(
    estimators: Sequence[_Estimator],
    features: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray | None = None,
) -> None:
    """Fits each estimator in place on one thread. A multithreaded fit stalls on a busy core."""

    def fit_estimator(estimator: _Estimator) -> None:
        with threadpool_limits(1, "openmp"):  # The limit is thread-local.
            estimator.fit(features, targets, sample_weight=weights)

    with ThreadPoolExecutor(get_core_count()) as pool:
        list(pool.map(fit_estimator, estimators))  # Consuming the results raises any exception.


def _predict_at_best_stage(
    predictors: Sequence[_StagedPredictor],
    validation: _Examples,
    test: _Examples,
    compute_validation_loss: Callable[[np.ndarray], float],
) -> np.ndarray:
    """Predicts on ``test`` with the estimator and boosting round of least validation loss."""
    losses = {}
    for index, predict_stages in enumerate(predictors):
        for stage, predictions in enumerate(predict_stages(validation.features)):
            losses[index, stage] = compute_validation_loss(predictions)
    best_index, best_stage = min(losses, key=lambda candidate: losses[candidate])
    return next(itertools.islice(predictors[best_index](test.features), best_stage, None))
