"""The positions of a site's sensors and possible sources."""

import dataclasses

import numpy as np

OFF_SITE = "off-site"  # The source of gas that blows in from outside.


@dataclasses.dataclass(frozen=True, eq=False)
class Geometry:
    """A site in local coordinates: metres east, north and above the ground.

    Attributes:
        sensor_names: In the order of the model's concentration columns.
        sensor_positions: ``[sensors, 3]``.
        sensor_channels: Each sensor's index in ``Roles.concentration``, ``[sensors]``. A column
            that has several sensors holds their maximum.
        source_names: The equipment that may leak.
        source_positions: ``[sources, 3]``.
        latitude: In degrees, or None if it is unknown.
        longitude: Likewise.
        elevation: Of the ground above sea level, in metres.
        temperature: The air's mean temperature, in C.
        vane_offset: The degrees to add to the wind direction, or None to estimate them.
        class_rates: The lowest rate of each leak class in kg/h, by name. It may be empty.
    """

    sensor_names: tuple[str, ...]
    sensor_positions: np.ndarray
    sensor_channels: np.ndarray
    source_names: tuple[str, ...]
    source_positions: np.ndarray
    latitude: float | None = None
    longitude: float | None = None
    elevation: float = 0.0
    temperature: float = 15.0
    vane_offset: float | None = None
    class_rates: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def channel_positions(self) -> np.ndarray:
        """Each column's sensor positions, repeated to one length, ``[channels, positions, 3]``."""
        counts = np.bincount(self.sensor_channels)
        return np.stack(
            [
                np.resize(self.sensor_positions[self.sensor_channels == channel], (counts.max(), 3))
                for channel in range(len(counts))
            ]
        )
