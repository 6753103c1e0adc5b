"""For each of the paper's modules, a synthetic task that needs it.

Each network trains on fresh batches, and is scored on others. The score is the mean squared error
over the target's variance, so a constant forecast scores 1.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from glt_jax import GLTransLSTM, Inputs, ceemdan
from glt_jax.config import ModelConfig
from tests.support import SELECTIVE_FORMS

pytestmark = pytest.mark.slow

STEPS = 16
BATCH_SIZE = 32
TRAINING_STEPS = 600
TEST_WINDOW_COUNT = 512
WINDOW_COUNT = TRAINING_STEPS * BATCH_SIZE + TEST_WINDOW_COUNT
NO_MODULES = ModelConfig(
    paga=False,
    adaptive_window=False,
    ceemdan=False,
    window_min=2,
    window=9,
    window_max=STEPS,
    offset_max=0.0,
    controller_units=4,
    controller_steps=2,
    lstm_layers=1,
    lstm_units=8,
    encoder_layers=1,
    heads=2,
    width=16,
    dense_units=16,
    **SELECTIVE_FORMS,
)


def select_test_windows(tree):
    return jax.tree.map(lambda array: array[-TEST_WINDOW_COUNT:], tree)


def train_network(inputs, target, **settings):
    """Trains on all but the test windows, and returns the function from inputs to outputs."""
    network = GLTransLSTM(dataclasses.replace(NO_MODULES, **settings))
    optimiser = optax.adam(optax.warmup_cosine_decay_schedule(0, 0.01, 100, TRAINING_STEPS))
    batches = jax.tree.map(
        lambda array: array[:-TEST_WINDOW_COUNT].reshape(-1, BATCH_SIZE, *array.shape[1:]),
        (inputs, target),
    )

    def compute_loss(variables, batch):
        outputs = network.apply(variables, batch[0])
        return jnp.square(outputs.change - batch[1]).mean() + outputs.physics_loss.mean()

    def take_step(carry, batch):
        variables, state = carry
        updates, state = optimiser.update(jax.grad(compute_loss)(variables, batch), state)
        return (optax.apply_updates(variables, updates), state), None

    @jax.jit
    def run_training(batches):
        variables = network.init(jax.random.key(0), jax.tree.map(lambda x: x[0], batches[0]))
        (variables, _), _ = jax.lax.scan(take_step, (variables, optimiser.init(variables)), batches)
        return variables

    variables, apply = run_training(batches), jax.jit(network.apply)
    return lambda inputs: jax.device_get(apply(variables, inputs))


def score_outputs(outputs, target):
    target = select_test_windows(target)
    return np.square(outputs.change - target).mean() / target.var()


def train_and_score(inputs, target, **settings):
    predict = train_network(inputs, target, **settings)
    return score_outputs(predict(select_test_windows(inputs)), target)


def draw_readings(rng):
    return rng.standard_normal((WINDOW_COUNT, STEPS), np.float32)


def test_the_gate_selects_the_step_at_which_a_control_jumped():
    rng = np.random.default_rng(0)
    readings, event_steps = draw_readings(rng), rng.integers(STEPS, size=WINDOW_COUNT)
    control_changes = 0.1 * draw_readings(rng) + 3 * np.eye(STEPS, dtype=np.float32)[event_steps]
    inputs = Inputs(readings[:, None], control_changes=control_changes[..., None])
    target = readings[np.arange(WINDOW_COUNT), event_steps]

    outputs = train_network(inputs, target, paga=True)(select_test_windows(inputs))
    assert score_outputs(outputs, target) < 0.05
    newest_weights = outputs.attention[0][:, 0, :, -1].sum(1)
    assert (newest_weights.argmax(1) == select_test_windows(event_steps)).mean() > 0.95
    # Eq. 9 as printed scales a whole row of scores, so it is no better than no gate.
    assert train_and_score(inputs, target, paga=True, gate_form="query") > 0.8
    assert train_and_score(inputs, target) > 0.8


def test_the_prior_directs_attention_to_recent_steps_at_the_same_position():
    rng = np.random.default_rng(0)
    readings, sensors = draw_readings(rng), rng.integers(4, size=(WINDOW_COUNT, STEPS))
    sensors[:, -2:] = sensors[:, [-1]]
    readings[:, -2:] = 0  # The newest steps give only the position.
    is_same_sensor = sensors == sensors[:, [-1]]
    weights = is_same_sensor * np.exp(-np.arange(STEPS - 1, -1, -1) / NO_MODULES.prior_tau)
    target = (weights * readings).sum(1) / weights.sum(1)
    target = (target / target.std()).astype(np.float32)
    inputs = Inputs(readings[:, None], positions=100 * np.float32(sensors[..., None]))

    outputs = train_network(inputs, target, paga=True)(select_test_windows(inputs))
    assert score_outputs(outputs, target) < 0.05
    newest_weights = outputs.attention[0][:, 0, :, -1].mean(1)
    assert (newest_weights * select_test_windows(is_same_sensor)).sum(1).mean() > 0.9
    # As printed, the prior is only a target, which attention cannot follow without the positions.
    assert train_and_score(inputs, target, paga=True, prior_form="loss") > 0.5
    assert train_and_score(inputs, target) > 0.5


def test_the_window_follows_the_regime_and_limits_what_is_seen():
    rng = np.random.default_rng(0)
    readings, is_slow = draw_readings(rng), rng.random(WINDOW_COUNT) < 0.5
    # Only the controller reads the regime, since the gate is off.
    regime = np.broadcast_to(np.float32(2 * is_slow - 1)[:, None, None], (WINDOW_COUNT, STEPS, 1))
    inputs = Inputs(readings[:, None], control_changes=regime)
    target = np.where(is_slow, readings[:, -12:].sum(1) / 12**0.5, readings[:, -2:].sum(1) / 2**0.5)
    target = target.astype(np.float32)

    predict = train_network(inputs, target, adaptive_window=True)
    test_inputs, is_slow = select_test_windows((inputs, is_slow))
    outputs = predict(test_inputs)
    lengths = outputs.window.length
    assert score_outputs(outputs, target) < 0.06
    assert lengths[is_slow].min() > 12 and lengths[~is_slow].max() < 4
    components = test_inputs.components.copy()
    components[..., :-8] += 1
    shifts = np.abs(predict(test_inputs._replace(components=components)).change - outputs.change)
    assert shifts[is_slow].mean() > 0.5 and shifts[~is_slow].max() < 0.001
    # The best forecast that ignores the regime scores (1 - 6 ** -0.5) / 2, which is 0.3.
    assert train_and_score(inputs, target) > 0.25


def test_the_lstms_rely_on_the_components_of_a_mixture():
    rng = np.random.default_rng(0)
    # The network reads too few steps to separate the tones itself. CEEMDAN reads the buffer.
    step_count = 2
    fast_periods = np.exp(rng.uniform(np.log(4), np.log(16), (WINDOW_COUNT, 1)))
    phases = rng.uniform(0, 2 * np.pi, (2, WINDOW_COUNT, 1))
    angles = 2 * np.pi * np.arange(96) / fast_periods
    fast, slow = np.sin(angles + phases[0]), np.sin(angles / 3.5 + phases[1])
    signal, target = np.float32(fast + slow), np.float32(slow[:, -step_count])
    components = ceemdan(signal, jax.random.key(0), num_imfs=2, trials=2, epsilon=0.005)
    components = np.asarray(components)[..., -step_count:]

    predict = train_network(Inputs(components), target, ceemdan=True)
    test_components = select_test_windows(components)
    assert score_outputs(predict(Inputs(test_components)), target) < 0.08
    imfs = np.roll(test_components[:, :-1], 1, axis=0)
    residue = test_components.sum(1, keepdims=True) - imfs.sum(1, keepdims=True)
    assert score_outputs(predict(Inputs(np.concatenate([imfs, residue], 1))), target) > 0.8
    copies = np.repeat(signal[:, None, -step_count:], 3, axis=1)
    assert train_and_score(Inputs(copies), target, ceemdan=True) > 0.25
