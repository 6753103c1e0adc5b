"""Class labels with a special meaning."""

from glt_jax.config import DataConfig
from glt_jax.data.names import format_names, normalize_name
from glt_jax.errors import InputError

UNLABELLED = -1
_DEFAULT_NORMAL_NAMES = ("0", "normal", "none", "no_leak", "non_leak", "noleak", "ok", "no")


def find_normal_class(class_names: list[str], config: DataConfig) -> str:
    """Returns the class that means no leak: ``data.normal``, or one with a conventional name."""
    candidates = [normalize_name(config.normal)] if config.normal else _DEFAULT_NORMAL_NAMES
    matches = [name for name in class_names if normalize_name(name) in candidates]
    if len(matches) != 1:
        raise InputError(
            f"Cannot determine which of the training classes, {format_names(class_names)}, "
            "means no leak. Name it with --config.data.normal=NAME. If it is 'None' and the data "
            "is a data frame, pandas read it as missing: pass keep_default_na=False to pandas."
        )
    return matches[0]
