"""Dense and normalisation layers on the fast primitives."""

import flax.linen as nn
import jax

from glt_jax.ops.primitives import matmul, standardise


class Dense(nn.Module):
    """``nn.Dense``, with the same parameters and a faster gradient."""

    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps ``[..., inputs]`` to ``[..., features]``."""
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features))
        y = matmul(x.reshape(-1, x.shape[-1]), kernel)
        y += self.param("bias", nn.initializers.zeros, (self.features,))[None]
        return y.reshape(*x.shape[:-1], self.features)


class LayerNorm(nn.Module):
    """``nn.LayerNorm``, with the same parameters and a faster gradient."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Normalises the last axis of ``x``."""
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        standardised = standardise(x.reshape(-1, x.shape[-1]))
        return (standardised * scale[None] + bias[None]).reshape(x.shape)
