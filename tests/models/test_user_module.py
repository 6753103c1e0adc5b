import flax.linen as nn
import jax
import numpy as np
import pytest

from glt_jax import GLTransLSTM, InputError
from glt_jax.models.user_module import UserModule
from tests.support import make_random_inputs, make_tiny_model_config

INPUTS = make_random_inputs()
SEEDS = np.array([5, 6, 7], np.uint32)


def make_module(function):
    """Returns a module that applies `function(x, train)` to a `[batch, 40]` projection."""

    class Network(nn.Module):
        @nn.compact
        def __call__(self, inputs, *, train=False):
            return function(nn.Dense(40)(inputs.pyramid), train)

    return UserModule.from_module(Network(), INPUTS)


def apply_module(module, inputs, seeds, lead_count=0):
    params = module.init_params(jax.random.key(0), inputs)
    return module.apply(params, inputs, seeds, class_count=0, lead_count=lead_count)


def test_a_windows_result_depends_on_its_seed_and_not_on_its_batch():
    def function(x, train):
        return {"change": (nn.Dropout(0.5)(x, deterministic=not train) + x.mean(0)[None]).sum(1)}

    module, run = make_module(function), jax.jit(apply_module, static_argnums=0)
    change = run(module, INPUTS, SEEDS).change
    order = np.array([2, 2, 2])
    repeated = run(module, jax.tree.map(lambda array: array[order], INPUTS), SEEDS).change
    np.testing.assert_allclose(repeated[2], change[2], rtol=1e-6)
    assert len(set(repeated.tolist())) == 3


def test_a_module_with_seeds_is_called_as_the_built_in_network_is():
    network = GLTransLSTM(make_tiny_model_config(), classes=3)
    module = UserModule(identity=None, module=network)
    params = jax.eval_shape(network.init, jax.random.key(0), INPUTS)["params"]

    def apply_directly(params, inputs, seeds):
        return network.apply({"params": params}, inputs, train=True, seeds=seeds)

    actual = jax.make_jaxpr(lambda *args: module.apply(*args, 3, 0))(params, INPUTS, SEEDS)
    expected = jax.make_jaxpr(apply_directly)(params, INPUTS, SEEDS)
    assert [e.primitive for e in actual.eqns] == [e.primitive for e in expected.eqns]


def test_step_changes_are_used_only_for_a_multi_step_forecast():
    module = make_module(lambda x, _: {"change": x[:, 0], "step_changes": x[:, :5]})

    def compute_shapes(lead_count):
        return jax.eval_shape(lambda: apply_module(module, INPUTS, None, lead_count))

    assert compute_shapes(0).step_changes is None
    assert compute_shapes(5).step_changes.shape == (3, 5)
    with pytest.raises(InputError, match=r"step_changes of the shape \[batch, 6\]"):
        compute_shapes(6)


def test_the_identity_covers_training_code_and_large_constants():
    def compute_identity(rate=0.1, scale=1):
        matrix = scale * np.arange(4000, dtype=np.float32).reshape(40, 100)
        return make_module(
            lambda x, train: {"change": nn.Dropout(rate, deterministic=not train)(x @ matrix)[:, 0]}
        ).identity

    identity = compute_identity()
    with jax.enable_x64(), jax.default_matmul_precision("highest"):
        assert compute_identity() == identity
    assert len({identity, compute_identity(rate=0.2), compute_identity(scale=2)}) == 3


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x[:, 0], x), "an Outputs, or a dictionary .* got tuple"),
        (lambda x: {"forecast": x[:, 0]}, r"got \['forecast'\]"),
        (lambda x: {"logits": x}, r"change of the shape \[batch\], got None"),
        (lambda x: {"change": x[:, :1]}, r"change of the shape \[batch\], got \[batch, 1\]"),
        (lambda x: {"change": x[:, 0], "physics_loss": x.sum()}, "physics_loss with a leading"),
        (lambda x: nn.BatchNorm(False)(x), r"collections \['batch_stats', 'params'\]"),
        (lambda x: nn.Dense(1, param_dtype=np.float16)(x), "float32 array .* float16"),
    ],
)
def test_an_invalid_module_is_rejected(function, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(lambda: apply_module(make_module(lambda x, _: function(x)), INPUTS, None))
