"""The input and output types of the networks."""

from typing import NamedTuple

import jax

from glt_jax.ops.shapes import check_shapes


class Inputs(NamedTuple):
    """A batch of scaled windows, newest step last. Only the components are required.

    Attributes:
        components: The IMFs and residue of the compressed concentration,
            ``[batch, components, steps]``.
        covariates: Inputs that every component's LSTM shares, ``[batch, steps, features]``.
        control_changes: The input of the gate (Eq. 8), ``[batch, steps, controls]``.
        valve_changes: 1 where an operating valve moved, ``[batch, steps]``.
        rise: The newest change as a multiple of the jump threshold, ``[batch]``.
        ambient: The temperature that the cold rule reads (Eq. 15), ``[batch]``.
        positions: The position of each step's peak sensor (Eq. 10), ``[batch, steps, dims]``.
        pyramid: Pooled summaries of a longer history, ``[batch, summaries]``.
    """

    components: jax.Array
    covariates: jax.Array | None = None
    control_changes: jax.Array | None = None
    valve_changes: jax.Array | None = None
    rise: jax.Array | None = None
    ambient: jax.Array | None = None
    positions: jax.Array | None = None
    pyramid: jax.Array | None = None

    def check(self) -> None:
        """Raises a ValueError that names any field of the wrong shape."""
        check_shapes(
            components=(self.components, "batch, components, steps"),
            covariates=(self.covariates, "batch, steps, features"),
            control_changes=(self.control_changes, "batch, steps, controls"),
            valve_changes=(self.valve_changes, "batch, steps"),
            rise=(self.rise, "batch"),
            ambient=(self.ambient, "batch"),
            positions=(self.positions, "batch, steps, dims"),
            pyramid=(self.pyramid, "batch, summaries"),
        )


class Window(NamedTuple):
    """The controller's output (Eq. 12) after the rules, and its Gaussian (Eq. 13)."""

    length: jax.Array  # [batch]
    offset: jax.Array  # [batch]
    feature_weights: jax.Array  # [batch, 1 + features]
    weights: jax.Array  # [batch, steps]
    log_weights: jax.Array  # [batch, steps]


class Outputs(NamedTuple):
    """A network's results and intermediates. Under ``jit`` the unused ones cost nothing.

    Attributes:
        change: The forecast change of the compressed concentration, ``[batch]``.
        logits: ``[batch, classes]``.
        physics_loss: Eq. 11, averaged over components, layers and heads, ``[batch]``.
        component_changes: The terms of ``change``, ``[batch, components]``.
        features: The input of the classifier, ``[batch, width]``.
        attention: For each layer, ``[batch, components, heads, steps, steps]``.
        gates: For each layer, ``[batch, steps, heads]``, or None with no gate.
        window: None with the adaptive window off.
        step_changes: The forecast change at steps 1 to ``config.forecast_steps``,
            ``[batch, forecast_steps]``, or None if that setting is 0.
    """

    change: jax.Array
    logits: jax.Array
    physics_loss: jax.Array
    component_changes: jax.Array
    features: jax.Array
    attention: tuple[jax.Array, ...]
    gates: tuple[jax.Array | None, ...]
    window: Window | None
    step_changes: jax.Array | None = None
