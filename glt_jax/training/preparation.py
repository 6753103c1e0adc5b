"""Builds an untrained model and its data from a series. Only training rows are fitted."""

__lazy_modules__ = ["glt_jax.training.site_fitting"]  # Only a run with a geometry needs it.

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np

from glt_jax.alarms.level import NO_LEVEL_RULE
from glt_jax.alarms.rule import AlarmRule
from glt_jax.config import Config
from glt_jax.data.classes import find_normal_class
from glt_jax.data.names import format_names
from glt_jax.data.roles import Roles
from glt_jax.data.series import Series, WindowSet
from glt_jax.data.splits import Split
from glt_jax.errors import InputError
from glt_jax.evaluation.baselines import fit_threshold
from glt_jax.features.inputs import count_plume_channels
from glt_jax.features.leads import fit_lead_scales
from glt_jax.features.limits import Limits, TrainingRange
from glt_jax.features.scaling import fit_scaling
from glt_jax.inference.alarm_settings import MuteSchedule, parse_setpoints
from glt_jax.inference.model import Model
from glt_jax.inference.pipeline import FittedConstants, Pipeline
from glt_jax.ingest.columns import parse_sensor_positions
from glt_jax.ops.backend import use_cpu_device
from glt_jax.ops.ceemdan.decomposition import compute_noise_modes
from glt_jax.training.injection import INJECTED_CLASSES, inject_leaks, select_normal_windows
from glt_jax.training.level_calibration import fit_level_rule
from glt_jax.training.sampling import Sampler
from glt_jax.training.site_fitting import fit_site

# The minimum lengths of the series with injected leaks, in multiples of model.history.
_INJECTED_TRAINING_HISTORIES = 384
_INJECTED_EVALUATION_HISTORIES = 96


class TrainingData(NamedTuple):
    """The windows of a run.

    Attributes:
        train: The windows to train on. With ``data.inject_leaks``, they have injected leaks.
        validation: The windows that select the best epoch, likewise.
        real_train: The training windows without injected leaks.
        real_validation: The validation windows without injected leaks.
        injected_test: The test windows with injected leaks, if there are any.
    """

    train: WindowSet
    validation: WindowSet
    real_train: WindowSet
    real_validation: WindowSet
    injected_test: WindowSet | None


def prepare_training(
    series: Series,
    split: Split,
    config: Config,
    pretrained: Model | None = None,
    module: nn.Module | None = None,
) -> tuple[Model, TrainingData]:
    """Builds the initial model and the windows of a run.

    Args:
        series: The whole data set.
        split: The rows at which the training, validation and test windows end.
        config: The run's settings.
        pretrained: The model to fine-tune, or None for random initial parameters.
        module: The user's own network, or None for the one that ``model.name`` selects.

    Returns:
        The model before its first step, and its data.
    """
    # An invalid alarm setting must fail now, and not after training.
    parse_setpoints(config.alarm.setpoints, series.roles)
    MuteSchedule(config.alarm.mute, series.roles, config.data.timezone)
    _check_plume_settings(config, series.roles)
    if config.data.inject_leaks:
        data = _build_injected_data(series, split, config)
        classes: tuple[str, ...] = INJECTED_CLASSES
    else:
        data = _build_real_data(series, split)
        classes = find_training_classes(data.train, config)
    model = build_untrained_model(data.real_train, data.train, classes, config, module)
    if site := model.select_site(config):
        model = dataclasses.replace(model, site=fit_site(model, site, data.real_train))
    if classes:
        level_rule = fit_level_rule(model, [data.real_train, data.real_validation])
        model = dataclasses.replace(model, level_rule=level_rule)
    if pretrained is not None:
        model = _transfer_parameters(pretrained, model)
    return model, data


def find_training_classes(training_set: WindowSet, config: Config) -> tuple[str, ...]:
    """Returns the names of the classes in ``training_set``, the normal class first."""
    series = training_set.series
    if not series.classes:
        return ()
    labels = np.unique(series.labels[training_set.end_indices])
    names = [series.classes[label] for label in labels if label >= 0]
    if len(names) < 2:
        raise InputError(
            f"The training part has only the classes [{format_names(names)}], and a classifier "
            "needs two. Use data with earlier leaks, train on injected ones with "
            "--config.data.inject_leaks=true, or train the forecast alone with --config.data.label="
        )
    normal_class = find_normal_class(names, config.data)

    def get_sort_key(name: str) -> tuple[bool, str]:
        # Zero padding sorts numeric names by value.
        return name != normal_class, name.zfill(20) if name.isdecimal() else name

    return tuple(sorted(names, key=get_sort_key))


def build_untrained_model(
    real_set: WindowSet,
    training_set: WindowSet,
    classes: tuple[str, ...],
    config: Config,
    module: nn.Module | None = None,
) -> Model:
    """Fits a model's constants, and initialises its parameters.

    Args:
        real_set: The training windows without injected leaks. They determine the scaling, the
            training range and the screening limits.
        training_set: The windows to train on. They determine the threshold baseline, the
            correction for class-balanced sampling and the scales of distant forecasts.
        classes: The class names, the normal class first. Empty for a forecast-only model.
        config: The run's settings.
        module: As for `prepare_training`.

    Returns:
        A model with the default alarm rule and no forecast interval.
    """
    series = real_set.series
    if config.data.inject_leaks:
        labels = np.minimum(training_set.series.labels, 1)
    else:
        labels, _ = training_set.series.map_labels(classes)
    sampler = Sampler(labels[training_set.end_indices], len(classes), config.train, config.seed)
    logit_count = max(len(classes), 1)
    noise = np.random.default_rng(0).standard_normal((config.ceemdan.trials, config.ceemdan.buffer))
    positions = parse_sensor_positions(config.data, series.roles)
    pipeline = Pipeline.from_config(config, series.roles, len(classes))

    # The CPU compiles these faster than a GPU does, and every device then starts from one model.
    with use_cpu_device():
        modes = compute_noise_modes(
            noise.astype(np.float32), num_imfs=config.ceemdan.num_imfs, sifts=config.ceemdan.sifts
        )
        scaling = fit_scaling(series, real_set.end_indices, config.model.jump_quantile, positions)
        offset = np.pad(scaling.offset, (0, count_plume_channels(config.model)))
        scaling = scaling._replace(offset=offset)
        lead_scales = None
        if config.model.forecast_steps or config.model.horizon > 1:
            lead_scales = fit_lead_scales(training_set, scaling, config.model.max_lead)
        fitted = FittedConstants(
            scaling=scaling,
            modes=np.asarray(modes),
            logit_shift=-np.log(sampler.oversampling_factors[:logit_count]).astype(np.float32),
            lead_scales=lead_scales,
        )
        if module is not None:
            user_module = pipeline.trace_module(module, fitted)
            pipeline = dataclasses.replace(pipeline, user_module=user_module)
        key = jax.random.fold_in(jax.random.key(config.seed), 0)
        params = jax.device_get(pipeline.init_params(key, fitted))

    threshold = None
    if classes:
        threshold = fit_threshold(
            training_set.series,
            labels,
            training_set.end_indices,
            len(classes),
            config.model.history,
        )
    return Model(
        config=config,
        roles=series.roles,
        step=series.step,
        unit=series.unit,
        classes=classes,
        params=params,
        fitted=fitted,
        training_range=TrainingRange.fit(series.values[real_set.end_indices]),
        threshold=threshold,
        limits=Limits.fit(series, real_set.end_indices, scaling),
        level_rule=NO_LEVEL_RULE,
        alarm=AlarmRule(),
        threshold_alarm=AlarmRule(),
        interval=np.full(2, np.nan),
        lead_intervals=np.full((config.model.forecast_steps, 2), np.nan),
        simple_forecasts={},
        user_module=pipeline.user_module,
    )


def _check_plume_settings(config: Config, roles: Roles) -> None:
    if not count_plume_channels(config.model):
        return
    names = "model.plume_features and model.plume_prior"
    if not (config.data.geometry and roles.wind and roles.direction):
        raise InputError(f"{names} need data.geometry, data.wind and data.direction.")
    if config.data.inject_leaks:
        raise InputError(
            f"{names} must be false with data.inject_leaks, whose plumes ignore data.geometry."
        )


def _build_real_data(series: Series, split: Split) -> TrainingData:
    train = WindowSet(series, split.train)
    validation = WindowSet(series, split.validation)
    return TrainingData(
        train=train,
        validation=validation,
        real_train=train,
        real_validation=validation,
        injected_test=None,
    )


def _build_injected_data(series: Series, split: Split, config: Config) -> TrainingData:
    """Injects simulated leaks into the normal windows of each part of ``split``."""
    history = config.model.history
    train = WindowSet(series, select_normal_windows(series, split.train, config))
    validation = WindowSet(series, select_normal_windows(series, split.validation, config))
    test = WindowSet(series, select_normal_windows(series, split.test, config))
    for name, window_set in (("training", train), ("validation", validation)):
        if len(window_set.end_indices) == 0:
            raise InputError(
                f"data.inject_leaks needs {history} consecutive normal rows in the {name} part. "
                "If all of the data is normal, ignore its labels with --config.data.label="
            )
    scaling = fit_scaling(series, train.end_indices, config.model.jump_quantile, None)

    def inject_into(window_set: WindowSet, history_count: int, rng_stream: int) -> WindowSet:
        rng = np.random.default_rng([config.seed, rng_stream])
        return inject_leaks(window_set, scaling, config, history_count * history, rng)

    injected_test = None
    if len(test.end_indices):
        injected_test = inject_into(test, _INJECTED_EVALUATION_HISTORIES, rng_stream=2)
    return TrainingData(
        train=inject_into(train, _INJECTED_TRAINING_HISTORIES, rng_stream=0),
        validation=inject_into(validation, _INJECTED_EVALUATION_HISTORIES, rng_stream=1),
        real_train=train,
        real_validation=validation,
        injected_test=injected_test,
    )


def _transfer_parameters(pretrained: Model, model: Model) -> Model:
    """Returns ``model`` with the parameters and noise modes of ``pretrained``, not its scaling."""
    if pretrained.classes != model.classes:
        raise InputError(
            f"train.init_from has the classes [{format_names(pretrained.classes)}], and the "
            f"training data has [{format_names(model.classes)}]. Fine-tuning needs the same "
            "classes."
        )
    pretrained_shapes = jax.tree.map(np.shape, (pretrained.params, pretrained.fitted.modes))
    required_shapes = jax.tree.map(np.shape, (model.params, model.fitted.modes))
    if pretrained_shapes != required_shapes:
        raise InputError(
            "train.init_from has parameters of other shapes, for the inputs "
            f"{format_names(pretrained.roles.channels)}. Fine-tuning needs as many inputs in each "
            "role, and the same model and ceemdan sizes."
        )
    fitted = model.fitted._replace(modes=pretrained.fitted.modes)
    return dataclasses.replace(model, params=pretrained.params, fitted=fitted)
