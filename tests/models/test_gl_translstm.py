import dataclasses
import functools
from operator import itemgetter

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from numpy.testing import assert_allclose

from glt_jax import GLTransLSTM, Inputs, build_network
from glt_jax.config import AS_PRINTED
from glt_jax.ops.backend import CPU, GPU, force_backend
from tests import reference
from tests.support import (
    SELECTIVE_FORMS,
    make_random_inputs,
    make_tiny_model_config,
    perturb_params,
)


def initialise_network(inputs, **overrides):
    network = GLTransLSTM(make_tiny_model_config(**overrides))
    return network, perturb_params(jax.jit(network.init)(jax.random.key(0), inputs))


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        SELECTIVE_FORMS,
        AS_PRINTED["model"] | {"encoder_layers": 1},
        {"paga": False, "adaptive_window": False, "pyramid": False},
    ],
)
def test_the_network_matches_its_numpy_reference(float64, overrides):
    inputs = make_random_inputs(dtype=float)
    network, variables = initialise_network(inputs, **overrides)
    variables = jax.tree.map(lambda param: np.asarray(param, float), variables)
    outputs = jax.jit(network.apply)(variables, inputs)
    for row in range(3):
        window = jax.tree.map(itemgetter(row), inputs)
        expected = reference.run_network(variables["params"], network.config, window)
        actual = {name: getattr(outputs, name)[row] for name in expected}
        chex.assert_trees_all_close(actual, expected, rtol=1e-7, atol=1e-11)


def test_gradients_reach_every_weight():
    network, variables = initialise_network(make_random_inputs())

    def compute_loss(params):
        outputs = network.apply({"params": params}, make_random_inputs())
        return (outputs.change**2).sum() + (outputs.logits**2).sum()

    grads = jax.jit(jax.grad(compute_loss))(variables["params"])
    for name, grad in flatten_dict(grads, sep="/").items():
        assert np.isfinite(grad).all() and np.any(grad), name
    for layer in range(2):
        assert np.all(grads[f"encoder_{layer}"]["gate_kernel"])
        assert np.any(grads["lstms"][f"kernel_{layer}"], axis=(1, 2)).all()
    # Length, offset and each feature weight.
    assert np.any(grads["controller"]["choice"]["kernel"], axis=0).tolist() == [True] * 7


def test_each_component_has_independent_weights_and_masks():
    inputs = make_random_inputs()
    network = GLTransLSTM(make_tiny_model_config())
    params = jax.jit(network.init)(jax.random.key(0), inputs)["params"]
    kernels = params["lstms"]["kernel_1"]
    assert abs(np.corrcoef(kernels[0].ravel(), kernels[1].ravel())[0, 1]) < 0.2

    params["lstms"] = jax.tree.map(lambda param: param[:1].repeat(3, 0), params["lstms"])
    inputs = inputs._replace(components=inputs.components[:, :1].repeat(3, 1))

    @jax.jit(static_argnums=0)
    def compute_lstm_states(train):
        rngs = {"dropout": jax.random.key(0)}
        _, collections = network.apply(
            {"params": params}, inputs, train=train, rngs=rngs, capture_intermediates=True
        )
        return collections["intermediates"]["projection"]["__call__"][0]

    without_dropout = compute_lstm_states(False)
    assert_allclose(without_dropout[0], without_dropout[1], atol=1e-6)
    with_dropout = compute_lstm_states(True)
    assert np.abs(with_dropout[0] - with_dropout[1]).max() > 1e-3


def test_components_are_the_only_required_input():
    inputs = Inputs(make_random_inputs().components)
    network, variables = initialise_network(inputs)
    outputs = jax.jit(network.apply)(variables, inputs)
    assert outputs.gates == (None, None)
    assert_allclose(outputs.change, outputs.component_changes.sum(1), atol=1e-6)
    assert_allclose(outputs.attention[1].sum(-1), 1, atol=1e-5)


def draw_variables(network, inputs, dtype):
    """Returns random variables without compiling the initialisers."""
    shapes = jax.eval_shape(network.init, jax.random.key(0), inputs)
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: rng.normal(0, 0.4, leaf.shape).astype(dtype), shapes)


SMALL_INPUTS = make_random_inputs(batch=2, components=1, steps=2)
SINGLE_LAYERS = {"lstm_layers": 1, "encoder_layers": 1, "adaptive_window": False}


def test_forecast_steps_only_adds_a_zero_initialised_head():
    config = make_tiny_model_config(**SINGLE_LAYERS)
    key = jax.random.key(0)
    outputs, base = jax.eval_shape(GLTransLSTM(config).init_with_output, key, SMALL_INPUTS)
    assert outputs.step_changes is None

    network = GLTransLSTM(dataclasses.replace(config, forecast_steps=5))

    @jax.jit
    def initialise_added_params():
        params = network.init(key, SMALL_INPUTS)["params"]
        return {name: params[name] for name in params.keys() - base["params"].keys()}

    added = jax.device_get(initialise_added_params())
    assert added.keys() == {"step_forecast_kernel", "step_forecast_bias"}
    assert not any(param.any() for param in added.values())

    # With the one-step head's weights, scaled by s, step s forecasts s times its change.
    inputs, scales = make_random_inputs(steps=2), np.arange(1, 6, dtype=np.float32)
    params = draw_variables(network, inputs, np.float32)["params"]
    params["step_forecast_kernel"] = params["forecast_kernel"][..., None] * scales
    params["step_forecast_bias"] = params["forecast_bias"].sum() * scales
    outputs = jax.jit(network.apply)({"params": params}, inputs)
    assert_allclose(outputs.step_changes, np.outer(outputs.change, scales), atol=1e-4)


@pytest.mark.parametrize("backend", [CPU, GPU], ids=["cpu", "gpu"])
def test_forward_mode_matches_finite_differences(float64, backend):
    network = GLTransLSTM(make_tiny_model_config(**SINGLE_LAYERS))

    def compute_loss(variables):
        outputs = network.apply(variables, SMALL_INPUTS, train=True, seeds=np.uint32([3, 4]))
        return (outputs.change + outputs.physics_loss).sum()

    compute_jvp = jax.jit(functools.partial(jax.jvp, compute_loss))
    with force_backend(backend):
        variables = draw_variables(network, SMALL_INPUTS, float)
        loss, slope = jax.device_get(compute_jvp((variables,), (variables,)))
        scaled = jax.tree.map(lambda param: (1 + 1e-8) * param, variables)
        next_loss, _ = jax.device_get(compute_jvp((scaled,), (variables,)))
    assert_allclose(slope, (next_loss - loss) / 1e-8, rtol=1e-5)


def test_bfloat16_approximates_the_reference_and_keeps_float32_parameters():
    config = make_tiny_model_config(lstm_layers=1, encoder_layers=1)
    network = GLTransLSTM(config, dtype=jnp.bfloat16)
    shapes = jax.eval_shape(network.init, jax.random.key(0), SMALL_INPUTS)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(shapes)} == {"float32"}

    variables = draw_variables(network, SMALL_INPUTS, np.float32)
    outputs = jax.device_get(jax.jit(network.apply)(variables, SMALL_INPUTS))
    assert outputs.physics_loss.dtype == np.float32
    other_outputs = outputs._replace(physics_loss=None)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(other_outputs)} == {"bfloat16"}
    window = jax.tree.map(itemgetter(0), SMALL_INPUTS)
    expected = reference.run_network(variables["params"], config, window)
    assert_allclose(np.float32(outputs.logits[0]), expected["logits"], atol=0.05)


@pytest.mark.parametrize(("name", "layer"), [("gru", "GRUCell_0"), ("transformer_lstm", "lstms")])
def test_another_models_name_needs_build_network(name, layer):
    config = make_tiny_model_config(name=name, lstm_layers=1, encoder_layers=1)
    with pytest.raises(ValueError, match=f"^config.name is '{name}'.*build_network"):
        GLTransLSTM(config)
    network, inputs = build_network(config, dtype=jnp.bfloat16), make_random_inputs(components=1)
    variables = jax.eval_shape(network.init, jax.random.key(0), inputs)
    assert layer in variables["params"] and "controller" not in variables["params"]
    assert jax.eval_shape(network.apply, variables, inputs).logits.dtype == jnp.bfloat16


def test_a_baseline_rejects_several_components():
    network = build_network(make_tiny_model_config(name="lstm"))
    with pytest.raises(ValueError, match=r"^components must be \[batch, 1, steps\]"):
        jax.eval_shape(network.init, jax.random.key(0), make_random_inputs())
