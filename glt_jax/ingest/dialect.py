"""How the cells of a source are written. Files and streams parse every cell with one such value."""

import ctypes
import dataclasses

from glt_jax.config import DataConfig
from glt_jax.data.names import split_list
from glt_jax.errors import InputError


class AmbiguityError(InputError):
    """Valid input has several interpretations. ``data.<setting>`` selects one."""

    def __init__(self, message: str, setting: str = "") -> None:
        super().__init__(message)
        self.setting = setting


def round_to_float32(number: float) -> float:
    """Sentinels are compared in float32, since -999.9 in that type differs from it in float64."""
    return ctypes.c_float(number).value


@dataclasses.dataclass(frozen=True)
class CellDialect:
    """The settings, completed by what the cells determine. An empty string means not yet known.

    Attributes:
        decimal_mark: "." or ",".
        date_order: "day" or "month", whichever comes first in a date that ends with its year.
        time_format: A ``strptime`` format, or the unit of numeric timestamps.
        timezone: The IANA time zone of timestamps that have no UTC offset.
        time_origin: The microseconds to add to a numeric timestamp.
        sentinels: The numbers that represent a missing value, rounded by `round_to_float32`.
    """

    decimal_mark: str = ""
    date_order: str = ""
    time_format: str = ""
    timezone: str = ""
    time_origin: int = 0
    sentinels: frozenset[float] = frozenset()

    @classmethod
    def from_config(cls, config: DataConfig) -> "CellDialect":
        """Returns what the settings state."""
        try:
            sentinels = frozenset(
                round_to_float32(float(item)) for item in split_list(config.missing)
            )
        except ValueError:
            raise InputError(f"data.missing must list numbers, got {config.missing!r}.") from None
        return cls(
            decimal_mark=config.decimal,
            date_order=config.date_order,
            time_format=config.time_format,
            timezone=config.timezone,
            sentinels=sentinels,
        )
