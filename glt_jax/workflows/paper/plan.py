"""The runs that each of the paper's tables needs."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Self

from glt_jax.config import AS_PRINTED, MODELS, Config
from glt_jax.data.names import split_list
from glt_jax.errors import InputError

TABLE_NAMES = ("models", "5", "6", "7", "8", "9", "10", "interventions", "figures")
_BATCH_SIZES = (64, 128, 256)
_PAPER_MODELS = {name: title for name, title in MODELS.items() if name != "shortcut"}
_MODULE_TITLES = {"paga": "PAGA", "adaptive_window": "adaptive window", "ceemdan": "CEEMDAN"}

ConfigsByRow = dict[str, list[Config]]  # A configuration for each seed, by row title.
_Overrides = Mapping[str, Mapping[str, object]]  # Values by settings group and setting name.


@dataclasses.dataclass(frozen=True)
class Plan:
    """The configurations of each table's rows. Tables share any run that they have in common.

    Attributes:
        config: The base settings: GL-TransLSTM with all three modules, and without the shortcut.
        seed_count: The number of seeds in the main comparison and the ablation.
        tables: The rows of each selected table, in the order of `TABLE_NAMES`.
    """

    config: Config
    seed_count: int
    tables: dict[str, ConfigsByRow]

    @classmethod
    def from_config(
        cls, config: Config, tables: str = "", seeds: int = 3, other_seeds: int = 1
    ) -> Self:
        """Plans the runs of the selected tables.

        Args:
            config: The base settings. Seeds count up from ``config.seed``.
            tables: A comma-separated selection of `TABLE_NAMES`, or "" for all.
            seeds: The number of seeds for the main comparison and the ablation.
            other_seeds: The number of seeds for the other batch sizes and the sensitivity runs.

        Returns:
            The plan.

        Raises:
            InputError: If ``tables`` has an unknown name.
        """
        selected_names = split_list(tables) or TABLE_NAMES
        for name in selected_names:
            if name not in TABLE_NAMES:
                raise InputError(
                    f"--tables has the unknown table {name!r}. Choose from {','.join(TABLE_NAMES)}."
                )
        full_model = {"name": "gl_translstm", "pyramid": False} | dict.fromkeys(
            _MODULE_TITLES, True
        )
        config = config.changed({"model": full_model})
        rows_by_table = {
            name: _plan_table(name, config, seeds, other_seeds)
            for name in TABLE_NAMES
            if name in selected_names
        }
        return cls(config, seeds, rows_by_table)

    @property
    def unique_configs(self) -> list[Config]:
        """The configuration of each run, without duplicates."""
        configs = []
        for rows in self.tables.values():
            for row_configs in rows.values():
                configs.extend(row_configs)
        return list(dict.fromkeys(configs))

    def format_run_counts(self) -> str:
        """Formats the number of rows and runs of each table, and the total number of runs."""
        lines = []
        for name, rows in self.tables.items():
            run_count = sum(len(configs) for configs in rows.values())
            lines.append(f"{name}: {len(rows)} rows from {run_count} runs")
        lines.append(f"{len(self.unique_configs)} runs in all, since tables share them.")
        return "\n".join(lines)


def _plan_table(name: str, config: Config, seed_count: int, other_seed_count: int) -> ConfigsByRow:
    if name == "5":
        return _plan_batch_sizes(config, seed_count, other_seed_count)
    if name == "9":
        return _plan_ablation(config, seed_count)
    if name == "10":
        return _plan_sensitivity(config, seed_count, other_seed_count)
    if name == "interventions":
        return {
            "without the shortcut": _expand_seeds(config, {}, seed_count),
            "with the shortcut": _expand_seeds(config, {"model": {"pyramid": True}}, seed_count),
        }
    rows = {
        title: _expand_seeds(config, {"model": {"name": model_name}}, seed_count)
        for model_name, title in _PAPER_MODELS.items()
    }
    if name == "models":
        rows["GL-TransLSTM as printed"] = _expand_seeds(config, AS_PRINTED, seed_count)
        rows |= _plan_shortcut_rows(config, seed_count)
    return rows


def _plan_shortcut_rows(config: Config, seed_count: int) -> ConfigsByRow:
    """Returns the rows that read the engineered features, which no other row does."""
    shortcut_alone = {"model": {"name": "shortcut", "pyramid": True}}
    whole_product = {"model": {"pyramid": True}}
    return {
        MODELS["shortcut"]: _expand_seeds(config, shortcut_alone, seed_count),
        "GL-TransLSTM with the shortcut": _expand_seeds(config, whole_product, seed_count),
    }


def _plan_batch_sizes(config: Config, seed_count: int, other_seed_count: int) -> ConfigsByRow:
    rows = {}
    for batch_size in _BATCH_SIZES:
        row_seed_count = seed_count if batch_size == config.train.batch_size else other_seed_count
        for model_name, title in _PAPER_MODELS.items():
            overrides: _Overrides = {
                "model": {"name": model_name},
                "train": {"batch_size": batch_size},
            }
            rows[f"{title}, batch {batch_size}"] = _expand_seeds(config, overrides, row_seed_count)
    return rows


def _plan_ablation(config: Config, seed_count: int) -> ConfigsByRow:
    no_modules = {"model": {"name": "transformer_lstm"}}
    rows = {"none (Transformer-LSTM)": _expand_seeds(config, no_modules, seed_count)}
    for module_count in range(1, len(_MODULE_TITLES) + 1):
        for enabled_modules in itertools.combinations(_MODULE_TITLES, module_count):
            title = " + ".join(_MODULE_TITLES[module] for module in enabled_modules)
            flags = {module: module in enabled_modules for module in _MODULE_TITLES}
            rows[title] = _expand_seeds(config, {"model": flags}, seed_count)
    return rows | _plan_shortcut_rows(config, seed_count)


def _plan_sensitivity(config: Config, seed_count: int, other_seed_count: int) -> ConfigsByRow:
    epoch_count = math.ceil(1.5 * config.train.epochs)
    overrides_by_title: dict[str, _Overrides] = {
        "3 LSTM layers": {"model": {"lstm_layers": 3}},
        "1 encoder layer": {"model": {"encoder_layers": 1}},
        "8 heads": {"model": {"heads": 8}},
        "128 dense units": {"model": {"dense_units": 128}},
        "learning rate 0.0005": {"train": {"learning_rate": 5e-4}},
        "learning rate 0.005": {"train": {"learning_rate": 5e-3}},
        f"{epoch_count} epochs": {"train": {"epochs": epoch_count}},
    }
    rows = {"as configured": _expand_seeds(config, {}, seed_count)}
    for title, overrides in overrides_by_title.items():
        rows[title] = _expand_seeds(config, overrides, other_seed_count)
    return rows


def _expand_seeds(config: Config, overrides: _Overrides, seed_count: int) -> list[Config]:
    """Returns ``config`` with ``overrides``, once for each seed from ``config.seed`` up.

    A fixed window gets the adaptive window's maximum length, so that every row reads as many steps.
    """
    config = config.changed(overrides)
    if not config.model.resolve_modules().adaptive_window:
        config = config.changed({"model": {"window": config.model.window_max}})
    seeds = range(config.seed, config.seed + seed_count)
    return [config.changed({"seed": seed}) for seed in seeds]
