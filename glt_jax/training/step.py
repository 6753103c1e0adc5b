"""The pure training step, pmapped over devices.

The data stays on the device. One call gathers the windows of many steps and builds their inputs,
and a second call runs those steps. Results do not depend on the number of devices: an uneven batch
is padded with zero weight, and dropout and noise are keyed by the step and by a window's index in
the whole batch.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from glt_jax.config import TrainConfig
from glt_jax.features.leads import compute_lead_units
from glt_jax.inference.pipeline import FittedConstants, Params, Pipeline
from glt_jax.models.interface import Inputs
from glt_jax.ops.backend import get_backend

PADDING = -1  # The window index of an unused batch entry.
_DEVICE_AXIS = "devices"

type Array = np.ndarray | jax.Array  # On the host or on a device.
# The flattened parameters, the optimiser state and the sum of each loss term.
type _StepCarry = tuple[jax.Array, optax.OptState, jax.Array]
type _GradientAndLosses = tuple[jax.Array, jax.Array]


class Windows[ArrayType: (np.ndarray, jax.Array)](NamedTuple):
    """Decomposed windows with their targets, on the host or on a device.

    Attributes:
        values: Centred readings, ``[rows, channels]``.
        end_indices: The row of ``values`` at which each window ends, ``[windows]``.
        components: The decomposed asinh-compressed peak, ``[windows, components, steps]``.
        volatility: Recent mean absolute change of the compressed peak, ``[windows]``.
        change: The compressed peak's change over the horizon in multiples of ``volatility``, or 0
            where there is no target, ``[windows]``.
        forecast_weight: The weight in the forecast loss, or 0 where there is no target,
            ``[windows]``.
        labels: Class indices, negative where there is no label, ``[windows]``.
        lead_changes: The compressed peak's change at each of the next steps, or 0 where there is
            no target, ``[windows, forecast_steps]``. None if that setting is 0.
        lead_weights: The weights of `compute_lead_losses`, or 0 where there is no target, likewise.
    """

    values: ArrayType
    end_indices: ArrayType
    components: ArrayType
    volatility: ArrayType
    change: ArrayType
    forecast_weight: ArrayType
    labels: ArrayType
    lead_changes: ArrayType | None = None
    lead_weights: ArrayType | None = None


class TrainState(NamedTuple):
    """The state that training updates.

    Attributes:
        step: The number of completed steps, an int32 scalar.
        params: The network's parameter tree.
        optimiser: The optimiser's state, for ``params`` flattened into one vector.
    """

    step: Array
    params: Params
    optimiser: optax.OptState


class Hyperparameters(NamedTuple):
    """The float32 scalars that the compiled step takes as arguments, and not as constants."""

    learning_rate: Array
    weight_decay: Array


class Losses[Value: (jax.Array, float)](NamedTuple):
    """A value for each term of the joint loss: arrays inside the step, and floats on the host."""

    forecast: Value
    classification: Value
    physics: Value


class ForecastTarget(NamedTuple):
    """The observations that `compute_forecast_loss` reads, each ``[windows]``."""

    change: jax.Array
    peak: jax.Array
    volatility: jax.Array


class LeadTarget(NamedTuple):
    """The target of a multi-step forecast, each ``[windows, leads]``.

    Attributes:
        changes: As ``Windows.lead_changes``.
        units: The units of the network's ``step_changes``.
        weights: Each target's weight in the whole batch's forecast loss.
    """

    changes: jax.Array
    units: jax.Array
    weights: jax.Array


class Examples(NamedTuple):
    """The inputs of the loss for one device. Every array has a row for each window.

    Attributes:
        inputs: The network's inputs.
        target: The forecast's target.
        labels: Class indices, negative where there is no label.
        seeds: Each window's dropout seed.
        loss_weights: Each window's weight in each term of the whole batch's loss.
        lead_target: None if ``model.forecast_steps`` is 0.
    """

    inputs: Inputs
    target: ForecastTarget
    labels: jax.Array
    seeds: jax.Array
    loss_weights: Losses[jax.Array]
    lead_target: LeadTarget | None


def divide_rounding_up(dividend: int, divisor: int) -> int:
    """Returns the ceiling of ``dividend / divisor``, in integer arithmetic."""
    return -(-dividend // divisor)


def compute_forecast_loss(
    loss_type: str, predicted: Array, target: Array, peak: Array, volatility: Array
) -> jax.Array:
    """Computes the forecast loss of each window.

    Args:
        loss_type: "absolute" on the compressed scale, or "squared" after decompression.
        predicted: Predicted change of ``peak`` in multiples of ``volatility``, ``[batch]``.
        target: Observed change in the same unit, ``[batch]``.
        peak: Newest asinh-compressed peak concentration, ``[batch]``.
        volatility: Recent mean absolute change of ``peak``, ``[batch]``.

    Returns:
        The unweighted loss, ``[batch]``.
    """
    chex.assert_equal_shape([predicted, target, peak, volatility])
    if loss_type == "absolute":
        return jnp.abs(predicted - target)
    predicted_concentration = jnp.sinh(peak + predicted * volatility)
    target_concentration = jnp.sinh(peak + target * volatility)
    return jnp.square(predicted_concentration - target_concentration)


def compute_lead_losses(loss_type: str, predicted: Array, target: Array, peak: Array) -> jax.Array:
    """Applies `compute_forecast_loss` to each lead of a multi-step forecast.

    Args:
        loss_type: As for `compute_forecast_loss`.
        predicted: Predicted changes of ``peak`` on the compressed scale, ``[batch, leads]``.
        target: Observed changes, ``[batch, leads]``.
        peak: Newest asinh-compressed peak concentration, ``[batch]``.

    Returns:
        The unweighted losses, ``[batch, leads]``.
    """
    peak = jnp.broadcast_to(peak[:, None], target.shape)
    return compute_forecast_loss(loss_type, predicted, target, peak, jnp.ones_like(peak))


def compute_newest_peak[ArrayType: (np.ndarray, jax.Array)](components: ArrayType) -> ArrayType:
    """Sums ``[windows, components, steps]`` to the newest compressed peak, ``[windows]``."""
    return components[..., -1].sum(1)


def compute_shard_indices(batch_size: int, device_count: int) -> np.ndarray:
    """Assigns the entries of a batch to devices and micro-batches.

    Returns:
        Indices into the batch, ``[device_count, micro-batches, micro-batch size]``. An index of
        ``batch_size`` or more is padding.
    """
    shard_size = divide_rounding_up(batch_size, device_count)
    microbatch_size = min(shard_size, get_backend().microbatch_size or shard_size)
    microbatch_count = divide_rounding_up(shard_size, microbatch_size)
    indices = np.arange(device_count * microbatch_count * microbatch_size, dtype=np.int32)
    return indices.reshape(device_count, microbatch_count, microbatch_size)


def _compute_loss_weights(windows: Windows[jax.Array], batch: jax.Array) -> Losses[jax.Array]:
    """Returns ``[batch]`` weights that average each term over the windows it applies to."""
    is_window = batch != PADDING
    weights = Losses(
        forecast=is_window * windows.forecast_weight[batch],
        classification=is_window & (windows.labels[batch] >= 0),
        physics=is_window,
    )
    return Losses._make(weight / jnp.maximum((weight > 0).sum(), 1) for weight in weights)


@dataclasses.dataclass(frozen=True)
class Trainer:
    """The step for one pipeline and one schedule.

    Trainers that are equal apart from their `Hyperparameters` share their compiled code.
    """

    pipeline: Pipeline
    config: TrainConfig
    total_steps: int

    @property
    def hyperparameters(self) -> Hyperparameters:
        """The configured values, for `run_steps`."""
        return Hyperparameters(
            learning_rate=np.asarray(self.config.learning_rate, np.float32),
            weight_decay=np.asarray(self.config.weight_decay, np.float32),
        )

    def build_optimiser(self, hyperparameters: Hyperparameters) -> optax.GradientTransformation:
        """Returns AdamW, with the configured gradient clipping and learning-rate schedule."""
        config = self.config
        peak_rate, weight_decay = hyperparameters
        learning_rate: optax.ScalarOrSchedule = peak_rate
        if config.schedule == "cosine":
            # optax.warmup_cosine_decay_schedule branches on its peak value, which is traced here.
            warmup_steps = self.total_steps // 50
            warmup = optax.linear_schedule(0, peak_rate, warmup_steps)
            decay = optax.cosine_decay_schedule(peak_rate, self.total_steps - warmup_steps, 0.01)
            learning_rate = optax.join_schedules([warmup, decay], [warmup_steps])
        clipping = optax.clip_by_global_norm(config.clip) if config.clip else optax.identity()
        return optax.chain(clipping, optax.adamw(learning_rate, weight_decay=weight_decay))

    def init_state(self, params: Params) -> TrainState:
        """Returns the state before the first step, as NumPy arrays."""

        def init_optimiser(params: Params) -> optax.OptState:
            vector, _ = ravel_pytree(params)
            return self.build_optimiser(self.hyperparameters).init(vector)

        # AdamW's initial state is all zeros, so it needs no device computation.
        shapes = jax.eval_shape(init_optimiser, params)
        return TrainState(
            step=np.zeros((), np.int32),
            params=jax.device_get(params),
            optimiser=jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes),
        )

    def gather_examples(
        self,
        fitted: FittedConstants,
        windows: Windows[jax.Array],
        batch: jax.Array,
        key: jax.Array,
        shard_indices: jax.Array,
    ) -> Examples:
        """Builds this device's shard of one batch.

        Args:
            fitted: The constants that scale the inputs.
            windows: The training set.
            batch: Indices into ``windows``, or `PADDING`, ``[batch]``. The same on each device.
            key: This step's key for dropout and input noise.
            shard_indices: This device's row of `compute_shard_indices`,
                ``[micro-batches, micro-batch size]``.

        Returns:
            Examples whose leading axes are ``shard_indices.shape``.
        """
        chex.assert_rank([batch, shard_indices], [1, 2])
        history = self.pipeline.config.model.history

        def select_shard(array: jax.Array) -> jax.Array:
            return array.at[shard_indices.ravel()].get(mode="fill", fill_value=0)

        def slice_buffer(end_index: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(windows.values, end_index + 1 - history, history)

        def split_microbatches(array: jax.Array) -> jax.Array:
            return array.reshape(*shard_indices.shape, *array.shape[1:])

        batch_weights = _compute_loss_weights(windows, batch)
        batch_seeds = jax.random.bits(key, batch.shape, jnp.uint32)
        window_indices = select_shard(batch)
        seeds = select_shard(batch_seeds)
        loss_weights = jax.tree.map(select_shard, batch_weights)
        buffers = jax.vmap(slice_buffer)(windows.end_indices[window_indices])

        def draw_noise(count: int) -> jax.Array:
            draws = jax.vmap(lambda seed: jax.random.normal(jax.random.key(seed), (count,)))(seeds)
            return self.config.input_noise * draws.astype(buffers.dtype)

        lead_target = None
        if windows.lead_changes is not None:
            assert windows.lead_weights is not None and fitted.lead_scales is not None
            lead_weights = jnp.where((batch != PADDING)[:, None], windows.lead_weights[batch], 0)
            lead_target = LeadTarget(
                changes=windows.lead_changes[window_indices],
                units=compute_lead_units(
                    windows.volatility[window_indices],
                    fitted.lead_scales,
                    self.pipeline.config.model.leads,
                ),
                weights=select_shard(lead_weights / jnp.maximum((lead_weights > 0).sum(), 1)),
            )
        components = windows.components[window_indices]
        examples = Examples(
            inputs=self.pipeline.build_inputs(fitted, buffers, components, draw_noise),
            target=ForecastTarget(
                change=windows.change[window_indices],
                peak=compute_newest_peak(components),
                volatility=windows.volatility[window_indices],
            ),
            labels=windows.labels[window_indices],
            seeds=seeds,
            loss_weights=loss_weights,
            lead_target=lead_target,
        )
        return cast(Examples, jax.tree.map(split_microbatches, examples))

    def compute_loss(self, params: Params, examples: Examples) -> tuple[jax.Array, jax.Array]:
        """Computes one micro-batch's contribution to the whole batch's loss.

        Returns:
            The joint loss, a scalar, and its terms in the order of `Losses`, ``[3]``. The
            forecast term is the loss at the horizon plus the mean loss of any multi-step forecast.
        """
        outputs = self.pipeline.apply_network(params, examples.inputs, examples.seeds)
        logits = outputs.logits
        one_hot_labels = jax.nn.one_hot(examples.labels, logits.shape[-1], dtype=logits.dtype)
        window_losses = Losses(
            forecast=compute_forecast_loss(
                self.config.forecast_loss,
                predicted=outputs.change,
                target=examples.target.change,
                peak=examples.target.peak,
                volatility=examples.target.volatility,
            ),
            classification=optax.softmax_cross_entropy(logits, one_hot_labels),
            physics=outputs.physics_loss,
        )
        terms = (jnp.stack(window_losses) * jnp.stack(examples.loss_weights)).sum(1)
        if (lead_target := examples.lead_target) is not None:
            assert outputs.step_changes is not None
            lead_losses = compute_lead_losses(
                self.config.forecast_loss,
                predicted=outputs.step_changes * lead_target.units,
                target=lead_target.changes,
                peak=examples.target.peak,
            )
            lead_loss = (lead_losses * lead_target.weights).sum()
            terms = terms.at[Losses._fields.index("forecast")].add(lead_loss)
        losses = Losses(*terms)
        joint_loss = (
            losses.forecast + losses.classification + self.config.physics_weight * losses.physics
        )
        return joint_loss, terms

    def compute_gradient(
        self, vector: jax.Array, unravel: Callable[[jax.Array], Params], examples: Examples
    ) -> _GradientAndLosses:
        """Sums the gradient over micro-batches and devices. It must run under ``pmap``.

        Args:
            vector: The flattened parameters, ``[parameters]``.
            unravel: Restores the parameter tree from ``vector``.
            examples: This device's micro-batches, from `gather_examples`.

        Returns:
            The whole batch's gradient, ``[parameters]``, and its loss terms, ``[3]``.
        """

        @functools.partial(jax.grad, has_aux=True)
        def differentiate_loss(
            vector: jax.Array, microbatch: Examples
        ) -> tuple[jax.Array, jax.Array]:
            return self.compute_loss(unravel(vector), microbatch)

        def add_microbatch(
            totals: _GradientAndLosses, microbatch: Examples
        ) -> tuple[_GradientAndLosses, None]:
            return jax.tree.map(jnp.add, totals, differentiate_loss(vector, microbatch)), None

        zeros = (jnp.zeros_like(vector), jnp.zeros(len(Losses._fields), jnp.float32))
        device_totals, _ = jax.lax.scan(add_microbatch, zeros, examples)
        return cast(_GradientAndLosses, jax.lax.psum(device_totals, _DEVICE_AXIS))

    def gather_steps(
        self,
        fitted: FittedConstants,
        windows: Windows[jax.Array],
        batches: jax.Array,
        first_step: jax.Array,
        key: jax.Array,
        shard_indices: jax.Array,
    ) -> Examples:
        """Applies `gather_examples` to the batches of consecutive steps.

        Args:
            fitted: The constants that scale the inputs.
            windows: The training set.
            batches: Indices into ``windows``, or `PADDING`, ``[steps, batch]``.
            first_step: The step number of ``batches[0]``, a scalar.
            key: The run's key, into which each step number is folded.
            shard_indices: This device's row of `compute_shard_indices`.

        Returns:
            Examples whose leading axes are ``[steps, *shard_indices.shape]``.
        """

        def gather_step(batch: jax.Array, step: jax.Array) -> Examples:
            step_key = jax.random.fold_in(key, step)
            return self.gather_examples(fitted, windows, batch, step_key, shard_indices)

        steps = first_step + jnp.arange(len(batches), dtype=jnp.int32)
        return jax.vmap(gather_step)(batches, steps)

    def run_steps(
        self,
        state: TrainState,
        hyperparameters: Hyperparameters,
        step_count: jax.Array,
        step_examples: Examples,
    ) -> tuple[TrainState, jax.Array]:
        """Takes consecutive optimiser steps. It must run under ``pmap``.

        Args:
            state: The state before the first step.
            hyperparameters: The peak learning rate and the weight decay.
            step_count: The number of steps, a scalar. Later rows of ``step_examples`` are padding.
            step_examples: This device's result of `gather_steps`.

        Returns:
            The new state, and each term of `Losses` summed over the steps, ``[3]``.
        """
        vector, unravel = ravel_pytree(state.params)
        optimiser = self.build_optimiser(hyperparameters)

        def take_step(index: jax.Array, carry: _StepCarry) -> _StepCarry:
            vector, optimiser_state, loss_sums = carry
            examples = jax.tree.map(
                lambda array: jax.lax.dynamic_index_in_dim(
                    array, index, keepdims=False, allow_negative_indices=False
                ),
                step_examples,
            )
            gradient, terms = self.compute_gradient(vector, unravel, examples)
            updates, optimiser_state = optimiser.update(gradient, optimiser_state, vector)
            updated = (vector + updates, optimiser_state, loss_sums + terms)
            update_unless_padding = functools.partial(jnp.where, index < step_count)
            return cast(_StepCarry, jax.tree.map(update_unless_padding, updated, carry))

        # With a dynamic trip count, the host would wait for the GPU after every step.
        trip_count = len(step_examples.seeds) if get_backend().is_gpu else step_count
        initial_carry = (vector, state.optimiser, jnp.zeros(len(Losses._fields), jnp.float32))
        vector, optimiser_state, loss_sums = jax.lax.fori_loop(
            0, trip_count, take_step, initial_carry
        )
        new_state = TrainState(
            step=state.step + step_count, params=unravel(vector), optimiser=optimiser_state
        )
        return new_state, loss_sums


def map_over_devices(function: Callable[..., Any], replicated_count: int, **options: Any) -> Any:
    """Applies ``jax.pmap`` to ``function``, along the leading axis of its last argument.

    Args:
        function: Takes ``replicated_count + 1`` positional arguments.
        replicated_count: The number of leading arguments that are the same on every device.
        **options: Keyword arguments of ``jax.pmap``.

    Returns:
        The pmapped function.
    """
    in_axes = (None,) * replicated_count + (0,)
    return jax.pmap(function, _DEVICE_AXIS, in_axes=in_axes, **options)


def map_trainer(trainer: Trainer, devices: tuple[Any, ...]) -> tuple[Any, Any]:
    """Returns ``trainer.gather_steps`` and ``trainer.run_steps``, pmapped over ``devices``.

    No argument shape of ``run_steps`` depends on the training set, so it can be compiled before
    the windows are decomposed.
    """
    static_config = dataclasses.replace(trainer.config, learning_rate=0.0, weight_decay=0.0)
    return _map_static_trainer(dataclasses.replace(trainer, config=static_config), devices)


@functools.cache
def _map_static_trainer(trainer: Trainer, devices: tuple[Any, ...]) -> tuple[Any, Any]:
    return (
        map_over_devices(trainer.gather_steps, replicated_count=5, devices=devices),
        map_over_devices(trainer.run_steps, replicated_count=3, devices=devices, out_axes=None),
    )
