"""Proposes each trial's settings with Optuna.

A proposal depends only on the seed and the finished trials. A resumed search therefore continues
as an uninterrupted one does, and needs neither a database nor the state of a random generator.
"""

import dataclasses
import importlib
import itertools
import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from glt_jax.config import Config, flatten_settings, nest_settings
from glt_jax.errors import InputError
from glt_jax.evaluation.results import EpochRecord
from glt_jax.workflows.search_space import Choices, Range, SearchSpace

type Settings = dict[str, Any]  # By dotted name.

_SIGNIFICANT_DIGITS = 3
# Random draws replace a proposal that is invalid or is a repeat. This many mean that none is left.
_MAX_RANDOM_DRAWS = 2000


class Trial(NamedTuple):
    """A finished trial.

    Attributes:
        number: Counts from 1.
        settings: The value of each searched setting.
        directory: Its run directory, relative to the search's.
        best_epoch: The record of the epoch that training selected, or None if training failed.
    """

    number: int
    settings: Settings
    directory: str
    best_epoch: EpochRecord | None

    @property
    def score(self) -> float:
        """The validation score. Higher is better, and a failed trial has the lowest."""
        return self.best_epoch["validation"]["score"] if self.best_epoch else -math.inf


class TrialSampler:
    """Proposes settings in ``space``, with Optuna's tree-structured Parzen estimator (TPE).

    Args:
        config: The settings that are not searched, the first trial's values and the seed.
        space: The searched settings.

    Raises:
        InputError: The tune extra is not installed.
    """

    def __init__(self, config: Config, space: SearchSpace) -> None:
        self._optuna = _import_optuna()
        self._config = config
        self._space = space
        self._distributions = {name: self._make_distribution(space[name]) for name in space}

    def propose_settings(self, trials: Sequence[Trial]) -> Settings | None:
        """Returns valid settings that none of ``trials`` has, or None if none remain.

        Raises:
            InputError: The space has no valid combination of values.
        """
        used_settings = [trial.settings for trial in trials]
        last_error = None
        for settings in self._draw_candidates(trials):
            if settings in used_settings:
                continue
            try:
                self._config.changed(nest_settings(settings))
            except InputError as error:  # For example, model.heads does not divide model.width.
                last_error = error
            else:
                return settings
        if not trials:
            raise InputError(f"The search space has no valid combination of values. {last_error}")
        return None

    def _draw_candidates(self, trials: Sequence[Trial]) -> Iterator[Settings]:
        """Yields the configured values if they are in the space, a TPE draw, then random draws."""
        configured = flatten_settings(dataclasses.asdict(self._config))
        if all(domain.includes(configured[name]) for name, domain in self._space.items()):
            yield {name: configured[name] for name in self._space}

        optuna = self._optuna
        seed = int(np.random.default_rng([self._config.seed, len(trials)]).integers(2**32))
        tpe_study = self._create_study(optuna.samplers.TPESampler(seed=seed))
        tpe_study.add_trials(
            optuna.trial.create_trial(
                params=trial.settings, distributions=self._distributions, value=trial.score
            )
            for trial in trials
        )
        random_study = self._create_study(optuna.samplers.RandomSampler(seed=seed))
        for study in [tpe_study, *itertools.repeat(random_study, _MAX_RANDOM_DRAWS)]:
            values = study.ask(self._distributions).params
            yield {name: _round_value(values[name], self._space[name]) for name in self._space}

    def _create_study(self, sampler: Any) -> Any:
        logging = self._optuna.logging
        verbosity = logging.get_verbosity()
        logging.set_verbosity(logging.WARNING)  # Optuna logs the creation of each study.
        try:
            return self._optuna.create_study(direction="maximize", sampler=sampler)
        finally:
            logging.set_verbosity(verbosity)

    def _make_distribution(self, domain: Range | Choices) -> Any:
        distributions = self._optuna.distributions
        if isinstance(domain, Choices):
            return distributions.CategoricalDistribution(domain.values)
        if isinstance(domain.low, int):
            return distributions.IntDistribution(domain.low, domain.high, domain.is_logarithmic)
        return distributions.FloatDistribution(domain.low, domain.high, domain.is_logarithmic)


def _import_optuna() -> ModuleType:
    try:
        # An import statement would make the extra mandatory on Python 3.12, where none is lazy.
        return importlib.import_module("optuna")
    except ImportError:
        raise InputError('glt tune needs Optuna: pip install "glt_jax[tune]"') from None


def _round_value(value: Any, domain: Range | Choices) -> Any:
    """Rounds a float of a range, so that the printed value is short and is the one trained."""
    if isinstance(domain, Choices) or isinstance(value, int):
        return value
    return min(max(float(f"{value:.{_SIGNIFICANT_DIGITS}g}"), domain.low), domain.high)
