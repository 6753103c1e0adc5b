"""Compares, splits and formats the names of columns and classes."""

import re
import unicodedata
from collections.abc import Sequence

_MAX_NAME_LENGTH = 60


def normalize_name(name: object) -> str:
    """Case-folds a name, and replaces each run of spaces, hyphens and underscores with ``_``."""
    folded = unicodedata.normalize("NFKC", str(name)).strip().casefold()
    return re.sub(r"[\s_-]+", "_", folded)


def split_list(setting: str) -> list[str]:
    """Returns the non-empty items of a comma-separated setting, stripped of whitespace."""
    return [item.strip() for item in setting.split(",") if item.strip()]


def format_names(names: Sequence[str], max_count: int = 20) -> str:
    """Quotes and joins the first ``max_count`` names for a message, and counts the rest."""
    text = ", ".join(repr(name[:_MAX_NAME_LENGTH]) for name in names[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count} more"
    return text
