"""The equations of a methane leak: the pipe, the room or plume, and the sensor lag."""
