"""Every setting, as frozen dataclasses. docs/configuration.md documents them."""

import dataclasses
import difflib
import math
from collections.abc import Mapping
from typing import Any, ClassVar

from glt_jax.errors import InputError

MODELS = {
    "gl_translstm": "GL-TransLSTM",
    "lstm": "LSTM",
    "bpnn": "BPNN",
    "cnn": "CNN",
    "gru": "GRU",
    "transformer": "Transformer",
    "transformer_lstm": "Transformer-LSTM",
}
# The settings in which the paper as printed differs from the defaults, apart from its length.
AS_PRINTED: dict[str, dict[str, Any]] = {
    "model": {"normalise_prior": False, "sigma": 3.0},
    "train": {
        "schedule": "constant",
        "clip": 0.0,
        "weight_decay": 0.0,
        "input_noise": 0.0,
        "gap_rate": 0.0,
        "select": "accuracy",
    },
}
# The columns of a role whose setting is None. A file may lack them, unlike those that a user names.
DEFAULT_COLUMNS = {
    "time": "time",
    "label": "label",
    "concentration": "concentration",
    "controls": "temperature,pressure",
    "ambient": "ambient_temperature",
    "valve": "valve",
    "wind": "wind_speed",
    "direction": "wind_direction",
    "tag": "tag",
    "value": "value",
    "quality": "quality",
}
TYPE_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "one string, such as 'a,b'",
    str | None: "one string, such as 'a,b'",
}


def _define_range(default: Any, low: float, high: float = math.inf) -> Any:
    return dataclasses.field(default=default, metadata={"range": (low, high)})


def _define_choices(*choices: str) -> Any:
    return dataclasses.field(default=choices[0], metadata={"choices": choices})


def _has_type(value: object, expected_type: Any) -> bool:
    if isinstance(value, bool):
        return expected_type is bool
    if expected_type is float:
        return isinstance(value, int | float) and not math.isnan(value)
    return isinstance(value, expected_type)


def _check_setting(name: str, value: Any, field: dataclasses.Field[Any]) -> None:
    if not _has_type(value, field.type):
        type_name = TYPE_NAMES.get(field.type, "a group of settings")
        raise InputError(f"{name} must be {type_name}, got {value!r}.")
    if "choices" in field.metadata and value not in field.metadata["choices"]:
        choices = ", ".join(map(repr, field.metadata["choices"]))
        raise InputError(f"{name} must be one of {choices}, got {value!r}.")
    if "range" in field.metadata:
        low, high = field.metadata["range"]
        if not low <= value <= high:
            allowed = f"{low} or more" if high == math.inf else f"from {low} to {high}"
            raise InputError(f"{name} must be {allowed}, got {value}.")


@dataclasses.dataclass(frozen=True)
class _SettingGroup:
    """Checks the type of each field, and the range or choices that it declares."""

    prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if getattr(value, "ndim", None) == 0:  # A NumPy scalar, which JSON cannot store.
                value = value.item()
                object.__setattr__(self, field.name, value)
            _check_setting(self.prefix + field.name, value, field)


@dataclasses.dataclass(frozen=True)
class DataConfig(_SettingGroup):
    """The data's source, its dialect and the roles of its columns."""

    prefix = "data."

    path: str = ""
    site: str = _define_choices("enclosed", "outdoor")
    samples: int = _define_range(120_000, 1)
    seed: int = _define_range(0, 0)

    time: str | None = None
    label: str | None = None
    concentration: str | None = None
    controls: str | None = None
    covariates: str = ""
    ambient: str | None = None
    valve: str | None = None
    wind: str | None = None
    direction: str | None = None
    positions: str = ""
    geometry: str = ""
    normal: str = ""
    events: str = ""
    inject_leaks: bool = False
    inject_size: float = _define_range(30.0, 0.001)

    step: str = ""
    hold: int = _define_range(10, 0)
    aggregate: str = _define_choices("mean", "last")
    recordings: str = _define_choices("join", "separate")

    unit: str = ""
    lel: float = _define_range(0.0, 0, 100)
    molar_mass: float = _define_range(0.0, 0)

    time_format: str = ""
    date_order: str = _define_choices("", "day", "month")
    timezone: str = ""
    repeats: str = _define_choices("refuse", "last")
    decimal: str = _define_choices("", ".", ",")
    missing: str = (
        "-9999,-99999,-999,-999999,-7999,-6999,-99.99,-999.9,-999.99,-999.999,-9999.9,-9999.99"
    )
    encoding: str = "utf-8-sig"
    sheet: str = ""
    tag: str | None = None
    value: str | None = None
    quality: str | None = None
    good: str = "good,ok,192,true"

    def get_columns(self, role: str) -> str:
        """Returns the comma-separated column names of ``role``: the user's, or the default."""
        setting: str | None = getattr(self, role)
        return DEFAULT_COLUMNS[role] if setting is None else setting

    def is_chosen(self, role: str) -> bool:
        """Returns whether the user named the columns of ``role``, so that they must exist."""
        return getattr(self, role) is not None


@dataclasses.dataclass(frozen=True)
class CeemdanConfig(_SettingGroup):
    """The decomposition of each trailing buffer."""

    prefix = "ceemdan."

    buffer: int = _define_range(64, 8)
    num_imfs: int = _define_range(4, 1)
    trials: int = _define_range(20, 1)
    sifts: int = _define_range(3, 1)
    epsilon: float = _define_range(0.2, 0)
    backend: str = _define_choices("jax", "pyemd")


@dataclasses.dataclass(frozen=True)
class ModelConfig(_SettingGroup):
    """The network. Sizes are the paper's Tables 2 and 3, and lengths are in time steps."""

    prefix = "model."

    name: str = _define_choices(*MODELS)
    paga: bool = True
    adaptive_window: bool = True
    ceemdan: bool = True
    pyramid: bool = True
    plume_features: bool = False
    plume_prior: bool = False

    horizon: int = _define_range(1, 1)
    forecast_steps: int = _define_range(0, 0)
    history: int = _define_range(128, 8)
    window: int = _define_range(20, 2)
    window_min: int = _define_range(4, 1)
    window_max: int = _define_range(32, 2)
    offset_max: float = _define_range(4.0, 0)
    sigma: float = _define_range(0.0, 0)
    controller_units: int = _define_range(16, 1)
    controller_steps: int = _define_range(8, 1)
    jump_quantile: float = _define_range(0.99, 0, 1)
    cold_threshold: float = 5.0
    cold_gain: float = _define_range(0.5, 0)

    lstm_layers: int = _define_range(2, 1)
    lstm_units: int = _define_range(50, 1)
    encoder_layers: int = _define_range(2, 1)
    heads: int = _define_range(4, 1)
    width: int = _define_range(64, 1)
    dense_units: int = _define_range(64, 1)
    dropout: float = _define_range(0.2, 0, 0.99)

    prior_tau: float = _define_range(4.0, 0.001)
    prior_delta: float = _define_range(50.0, 0.001)
    normalise_prior: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.window_min < self.window < self.window_max < self.history:
            raise InputError(
                "model.window_min, model.window, model.window_max and model.history must increase "
                f"in that order, got {self.window_min}, {self.window}, {self.window_max} and "
                f"{self.history}."
            )
        if self.width % self.heads:
            raise InputError(f"model.heads ({self.heads}) must divide model.width ({self.width}).")

    def resolve_modules(self) -> "ModelConfig":
        """Returns a copy with the paper's three modules off in any model but GL-TransLSTM."""
        if self.name == "gl_translstm":
            return self
        return dataclasses.replace(self, paga=False, adaptive_window=False, ceemdan=False)

    @property
    def leads(self) -> range:
        """How many time steps ahead each output of the multi-step forecast is."""
        return range(1, self.forecast_steps + 1)

    @property
    def max_lead(self) -> int:
        """How many time steps after its window the furthest forecast target is."""
        return max(self.horizon, self.forecast_steps)

    @property
    def steps(self) -> int:
        """How many time steps the LSTMs and the encoder read."""
        return self.window_max if self.adaptive_window else self.window


@dataclasses.dataclass(frozen=True)
class TrainConfig(_SettingGroup):
    """The optimiser, the loss and the length of training."""

    prefix = "train."

    epochs: int = _define_range(100, 1)
    windows_per_epoch: int = _define_range(6144, 0)
    batch_size: int = _define_range(128, 1)
    learning_rate: float = _define_range(1e-3, 0)
    schedule: str = _define_choices("cosine", "constant")
    clip: float = _define_range(1.0, 0)
    weight_decay: float = _define_range(0.1, 0)
    input_noise: float = _define_range(0.7, 0)
    gap_rate: float = _define_range(0.1, 0, 1)
    forecast_loss: str = _define_choices("absolute", "squared")
    physics_weight: float = _define_range(1.0, 0)
    select: str = _define_choices("f1_and_loss", "accuracy")
    validation_windows: int = _define_range(4096, 0)
    init_from: str = ""
    tensorboard: bool = False


@dataclasses.dataclass(frozen=True)
class CalibrationConfig(_SettingGroup):
    """The targets of the alarm and the forecast interval on validation data."""

    prefix = "calibration."

    false_alarms_per_month: float = _define_range(1.0, 0)
    coverage: float = _define_range(0.9, 0.01, 0.999)


@dataclasses.dataclass(frozen=True)
class AlarmConfig(_SettingGroup):
    """The operator's alarm settings, which may also be given to a trained model."""

    prefix = "alarm."

    setpoints: str = ""
    mute: str = ""


@dataclasses.dataclass(frozen=True)
class Config(_SettingGroup):
    """The settings of a run."""

    seed: int = _define_range(0, 0, 2**31 - 1)
    data: DataConfig = DataConfig()
    ceemdan: CeemdanConfig = CeemdanConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    calibration: CalibrationConfig = CalibrationConfig()
    alarm: AlarmConfig = AlarmConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model.window_max <= self.ceemdan.buffer <= self.model.history:
            raise InputError(
                f"ceemdan.buffer must be from model.window_max ({self.model.window_max}) to "
                f"model.history ({self.model.history}), got {self.ceemdan.buffer}."
            )

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Config":
        """Inverts `dataclasses.asdict`. Settings that are absent keep their defaults."""
        return cls().changed(values)

    def changed(self, values: Mapping[str, Any]) -> "Config":
        """Returns a copy with nested ``values``, such as ``{"train": {"epochs": 5}}``."""
        return _replace_settings(self, values)


def check_setting_name(name: str) -> None:
    """Raises an `InputError` with the closest match unless the dotted ``name`` is a setting."""
    names = list(flatten_settings(dataclasses.asdict(Config())))
    if name not in names:
        matches = difflib.get_close_matches(name, names, n=1, cutoff=0.5)
        hint = f"Did you mean {matches[0]}?" if matches else "See docs/configuration.md."
        raise InputError(f"There is no setting {name}. {hint}")


def check_setting_value(name: str, value: Any) -> None:
    """Raises an `InputError` unless ``value`` has the type and range of the dotted ``name``."""
    group_name, _, field_name = name.rpartition(".")
    group = getattr(Config(), group_name) if group_name else Config()
    fields = {field.name: field for field in dataclasses.fields(group)}
    _check_setting(name, value, fields[field_name])


def flatten_settings(nested: Mapping[str, Any]) -> dict[str, Any]:
    """Converts ``{"train": {"epochs": 5}}`` to ``{"train.epochs": 5}``."""
    flat = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat.update({f"{key}.{name}": setting for name, setting in value.items()})
        else:
            flat[key] = value
    return flat


def nest_settings(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Inverts `flatten_settings`."""
    nested: dict[str, Any] = {}
    for path, value in flat.items():
        group, _, name = path.rpartition(".")
        if group:
            nested.setdefault(group, {})[name] = value
        else:
            nested[name] = value
    return nested


def _replace_settings[Group: _SettingGroup](group: Group, values: Mapping[str, Any]) -> Group:
    if not hasattr(values, "items"):
        name = group.prefix.removesuffix(".") or "values"
        raise InputError(f"{name} must be a dictionary of settings, got {values!r}.")
    changes = {}
    for name, value in values.items():
        current = getattr(group, name, None)
        if isinstance(current, _SettingGroup):
            changes[name] = _replace_settings(current, value)
        elif name in vars(group):
            changes[name] = value
        else:
            raise InputError(
                f"There is no setting {group.prefix}{name}. See docs/configuration.md."
            )
    return dataclasses.replace(group, **changes)
