"""The role of each input column."""

import dataclasses
import functools

import numpy as np

_UNLIMITED_HOLD_STEPS = 2**31


@dataclasses.dataclass(frozen=True)
class Roles:
    """The column names of each role. One column may have several roles."""

    concentration: tuple[str, ...]
    controls: tuple[str, ...] = ()
    covariates: tuple[str, ...] = ()
    ambient: tuple[str, ...] = ()
    valve: tuple[str, ...] = ()
    direction: tuple[str, ...] = ()
    wind: tuple[str, ...] = ()

    @functools.cached_property
    def channels(self) -> tuple[str, ...]:
        """The distinct input columns, with the concentration sensors first."""
        return tuple(dict.fromkeys(name for names in dataclasses.astuple(self) for name in names))

    def get_hold_limits(self, hold: int) -> np.ndarray:
        """Returns the maximum number of steps to forward-fill each channel, ``[channels]``.

        The limit is ``hold``, except that a valve's state is valid until its next reading.
        """
        return np.array(
            [_UNLIMITED_HOLD_STEPS if name in self.valve else hold for name in self.channels]
        )
