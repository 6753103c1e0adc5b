"""PAGA and its physics loss in a plain Flax model that smooths a noisy signal.

A control signal marks when the level has jumped. The gate reads it, and the physics loss biases
attention towards nearby steps. The data is simulated.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import glt_jax

STEPS, HEADS, WIDTH = 24, 2, 16


class Smoother(nn.Module):
    """One gated attention layer with learned positional embeddings."""

    @nn.compact
    def __call__(self, signal: jax.Array, control: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Both are ``[batch, steps]``. Returns the smoothed signal and Eq. 11."""
        x = nn.Dense(WIDTH)(signal[..., None])
        x += self.param("positions", nn.initializers.normal(0.1), (1, STEPS, WIDTH))
        q, k, v = (nn.DenseGeneral((HEADS, WIDTH // HEADS))(x) for _ in range(3))
        gate = glt_jax.physics_gate(
            control[..., None],
            self.param("gate_kernel", nn.initializers.lecun_normal(), (1, HEADS)),
            self.param("gate_bias", nn.initializers.zeros, (HEADS,)),
        )
        attended, weights = glt_jax.paga_attention(q, k, v, gate)
        prior = glt_jax.physics_prior(jnp.arange(STEPS), tau=2.0)
        smoothed = nn.DenseGeneral(1, axis=(-2, -1))(attended)[..., 0]
        return smoothed, glt_jax.physics_loss(weights, prior).mean()


def draw_batch(key: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the noisy signal, the jump indicator and the true level, each ``[64, steps]``."""
    jump_key, size_key, noise_key = jax.random.split(key, 3)
    jumps = jax.random.bernoulli(jump_key, 0.1, (64, STEPS)).astype(float)
    level = (jumps * jax.random.normal(size_key, jumps.shape)).cumsum(1)
    return level + 0.5 * jax.random.normal(noise_key, jumps.shape), jumps, level


model = Smoother()
optimiser = optax.adam(0.01)


def compute_loss(params: optax.Params, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the training loss on a new batch, and its mean squared error."""
    signal, control, level = draw_batch(key)
    smoothed, physics_loss = jax.jit(model.apply)(params, signal, control)
    error = jnp.square(smoothed - level).mean()
    return error + 10 * physics_loss, error


@jax.jit
def train_step(
    params: optax.Params, optimiser_state: optax.OptState, key: jax.Array
) -> tuple[optax.Params, optax.OptState, jax.Array]:
    """Returns the updated parameters and optimiser state, and the mean squared error."""
    grads, error = jax.grad(compute_loss, has_aux=True)(params, key)
    updates, optimiser_state = optimiser.update(grads, optimiser_state)
    return optax.apply_updates(params, updates), optimiser_state, error


params = jax.jit(model.init)(jax.random.key(0), *jnp.zeros((2, 1, STEPS)))
optimiser_state = optimiser.init(params)
for seed in range(1, 401):
    params, optimiser_state, error = train_step(params, optimiser_state, jax.random.key(seed))
print(f"Squared error on fresh data: {error:.3f}. The noisy signal's is 0.25.")
