"""PAGA inside Flax NNX's own attention layer, filtering padded sequences causally.

A control signal marks when the level has jumped, and the gate reads it. The physics loss ignores
the padding and the future steps. The data is simulated.
"""

import copy

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import glt_jax

STEPS, HEADS, WIDTH = 24, 2, 16


class CausalFilter(nnx.Module):
    """One gated attention layer with learned positional embeddings."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embedding = nnx.Linear(1, WIDTH, rngs=rngs)
        self.positions = nnx.Param(0.1 * jax.random.normal(rngs.params(), (1, STEPS, WIDTH)))
        self.gate = nnx.Linear(1, HEADS, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            HEADS, WIDTH, out_features=1, decode=False, rngs=rngs
        )

    def __call__(
        self, signal: jax.Array, control: jax.Array, is_valid: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """All are ``[batch, steps]``. Returns the filtered signal and Eq. 11."""
        x = self.embedding(signal[..., None]) + self.positions[...]
        gate = nnx.sigmoid(self.gate(control[..., None]))  # Eq. 8
        mask = nnx.make_attention_mask(is_valid, is_valid, dtype=bool)
        # The gate differs in each call, so it goes on a shallow copy, which shares the parameters.
        attention = copy.copy(self.attention)
        attention.attention_fn = glt_jax.make_paga_attention_fn(gate, nnx.dot_product_attention)
        attend = nnx.capture(attention, nnx.Intermediate)
        filtered, intermediates = attend(x, mask=mask, is_causal=True, sow_weights=True)
        (weights,) = jax.tree.leaves(intermediates)
        prior = glt_jax.physics_prior(jnp.arange(STEPS), tau=2.0)
        physics_loss = glt_jax.physics_loss(weights, prior, mask=mask, is_causal=True)
        return filtered[..., 0], physics_loss.mean()


def compute_loss(model: CausalFilter, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the training loss on a new batch, and its mean squared error."""
    jump_key, size_key, noise_key, length_key = jax.random.split(key, 4)
    jumps = jax.random.bernoulli(jump_key, 0.1, (64, STEPS)).astype(float)
    level = (jumps * jax.random.normal(size_key, jumps.shape)).cumsum(1)
    signal = level + 0.5 * jax.random.normal(noise_key, jumps.shape)
    is_valid = jnp.arange(STEPS)[None] < jax.random.randint(length_key, (64, 1), 12, STEPS + 1)
    filtered, physics_loss = model(jnp.where(is_valid, signal, 0), jumps, is_valid)
    error = jnp.square(filtered - level).mean(where=is_valid)
    return error + physics_loss, error


@nnx.jit
def train_step(model: CausalFilter, optimiser: nnx.Optimizer, key: jax.Array) -> jax.Array:
    """Updates ``model`` and ``optimiser`` in place, and returns the mean squared error."""
    grads, error = nnx.grad(compute_loss, has_aux=True)(model, key)
    optimiser.update(model, grads)
    return error


model = CausalFilter(nnx.Rngs(0))
optimiser = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
for seed in range(1, 301):
    error = train_step(model, optimiser, jax.random.key(seed))
print(f"Squared error on fresh data: {error:.3f}. The noisy signal's is 0.25.")
