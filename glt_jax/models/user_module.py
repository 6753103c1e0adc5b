"""Adapts a user's Linen module to the trainer, and identifies it without storing its code."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax.extend.core import Jaxpr, subjaxprs

from glt_jax.errors import InputError
from glt_jax.hashing import compute_sha256
from glt_jax.models.interface import Inputs, Outputs
from glt_jax.ops.backend import use_cpu_device

_DEFAULT_OUTPUTS: dict[str, Any] = dict.fromkeys(Outputs._fields) | {"attention": (), "gates": ()}
# The other fields appear only in figures.
_USED_OUTPUTS = ("change", "logits", "physics_loss", "step_changes")


class ModuleIdentity(NamedTuple):
    """What a run directory and a model file store of a module.

    Attributes:
        name: The name of its class.
        attributes: The name and ``repr`` of each attribute that is a number, a string, None or a
            sequence of those.
        sha256: The hash of the StableHLO of its initialisation, training and inference. It changes
            with any code that the module runs, and may change with the JAX or Flax release.
    """

    name: str
    attributes: tuple[tuple[str, str], ...]
    sha256: str

    def format(self) -> str:
        """Returns text such as ``Network(units=32)``."""
        return f"{self.name}({', '.join(f'{name}={value}' for name, value in self.attributes)})"


@dataclasses.dataclass(frozen=True)
class UserModule:
    """A module in place of the built-in network. Equal identities share their compiled code."""

    identity: ModuleIdentity
    module: nn.Module = dataclasses.field(compare=False)

    @classmethod
    def from_module(cls, module: nn.Module, inputs: Inputs) -> "UserModule":
        """Traces ``module`` on ``inputs``, whose leaves need only a shape."""
        name, attributes = describe_module(module)
        return cls(ModuleIdentity(name, attributes, _compute_module_hash(module, inputs)), module)

    def init_params(self, key: jax.Array, inputs: Inputs) -> Any:
        """Returns randomly initialised parameters."""
        return _init_params(self.module, key, inputs)

    def apply(
        self,
        params: Any,
        inputs: Inputs,
        seeds: jax.Array | None,
        class_count: int,
        lead_count: int,
    ) -> Outputs:
        """Runs the module, checks its results, and supplies those that it omits.

        Args:
            params: From `init_params`.
            inputs: The windows.
            seeds: A uint32 dropout seed for each window, ``[batch]``, or None for inference.
            class_count: 0 for a forecast-only model, whose logits are ignored.
            lead_count: ``model.forecast_steps``. If it is 0, ``step_changes`` is ignored.
        """
        outputs = _apply_module(self.module, params, inputs, seeds)
        batch_size, dtype = len(inputs.components), inputs.components.dtype
        if not class_count:
            outputs = outputs._replace(logits=jnp.zeros((batch_size, 1), dtype))
        if outputs.physics_loss is None:
            outputs = outputs._replace(physics_loss=jnp.zeros(batch_size, dtype))
        window_shapes = {"change": (), "logits": (max(class_count, 1),), "physics_loss": ()}
        if lead_count:
            window_shapes["step_changes"] = (lead_count,)
        else:
            outputs = outputs._replace(step_changes=None)
        for name, window_shape in window_shapes.items():
            array = getattr(outputs, name)
            if array is None or array.shape != (batch_size, *window_shape):
                shape = None if array is None else _format_batch_shape(array.shape[1:])
                raise InputError(
                    f"module must return {name} of the shape {_format_batch_shape(window_shape)}, "
                    f"got {shape}."
                )
            outputs = outputs._replace(**{name: array.astype(dtype)})
        return outputs


def describe_module(module: nn.Module) -> tuple[str, tuple[tuple[str, str], ...]]:
    """Returns the ``name`` and ``attributes`` of `ModuleIdentity`."""
    if not isinstance(module, nn.Module):
        raise InputError(f"module must be an instance of flax.linen.Module, got {module!r}.")
    names = [field.name for field in dataclasses.fields(module) if field.init]
    values = {name: getattr(module, name) for name in names if name not in ("name", "parent")}
    attributes = [(name, repr(value)) for name, value in values.items() if _is_literal(value)]
    return type(module).__name__, tuple(attributes)


def _is_literal(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_literal, value))
    return value is None or isinstance(value, int | float | str)


def _format_batch_shape(window_shape: tuple[int, ...]) -> str:
    return f"[{', '.join(['batch', *map(str, window_shape)])}]"


def _init_params(module: nn.Module, key: jax.Array, inputs: Inputs) -> Any:
    variables = nn.unbox(module.init(key, inputs, train=False))
    if set(variables) != {"params"}:
        raise InputError(
            f"module must have parameters and no other variables, got the collections "
            f"{sorted(variables)}. Replace nn.BatchNorm, for example, with nn.LayerNorm."
        )
    for path, value in flatten_dict(variables["params"]).items():
        if getattr(value, "dtype", None) != jnp.float32 or any("/" in name for name in path):
            raise InputError(
                f"Each parameter of module must be a float32 array with no / in its name, got "
                f"{path} of the type {getattr(value, 'dtype', type(value).__name__)}."
            )
    return variables["params"]


def _apply_module(
    module: nn.Module, params: Any, inputs: Inputs, seeds: jax.Array | None
) -> Outputs:
    """Runs a batch, so that no window's result depends on the batch or on the device count.

    A module with a ``seeds`` parameter is responsible for that itself, as `GLTransLSTM` is. Any
    other is vmapped over batches of one window, each with its own ``dropout`` key.
    """
    variables, is_training = {"params": params}, seeds is not None
    # inspect.signature would evaluate the user's annotations.
    if "seeds" in inspect.getargs(inspect.unwrap(type(module).__call__).__code__).args:
        return _convert_result(module.apply(variables, inputs, train=is_training, seeds=seeds))

    def apply_to_window(window: Inputs, seed: jax.Array | None) -> Outputs:
        batch = jax.tree.map(lambda array: array[None], window)
        rngs = {} if seed is None else {"dropout": jax.random.fold_in(jax.random.key(seed), 1)}
        outputs = _convert_result(module.apply(variables, batch, train=is_training, rngs=rngs))
        window_outputs: Outputs = jax.tree.map_with_path(_remove_batch_axis, outputs)
        return window_outputs

    return jax.vmap(apply_to_window)(inputs, seeds)


def _remove_batch_axis(path: jax.tree_util.KeyPath, array: jax.Array) -> jax.Array:
    if jnp.shape(array)[:1] != (1,):
        raise InputError(
            f"module must return {jax.tree_util.keystr(path, simple=True)} with a leading batch "
            f"axis, got the shape {jnp.shape(array)} for a batch of 1."
        )
    return array[0]


def _convert_result(result: Any) -> Outputs:
    if isinstance(result, Outputs):
        return result
    if not isinstance(result, Mapping) or not set(result) <= set(Outputs._fields):
        actual = list(result) if isinstance(result, Mapping) else type(result).__name__
        raise InputError(
            "module must return an Outputs, or a dictionary with some of its fields, such as "
            f"change and logits, got {actual}."
        )
    return Outputs(**{**_DEFAULT_OUTPUTS, **result})


def _compute_module_hash(module: nn.Module, inputs: Inputs) -> str:
    def run_module(inputs: Inputs, seeds: jax.Array) -> Any:
        params = _init_params(module, jax.random.key(seeds[0]), inputs)
        results = [_apply_module(module, params, inputs, mode) for mode in (seeds, None)]
        return params, [[getattr(result, name) for name in _USED_OUTPUTS] for result in results]

    seeds = jax.ShapeDtypeStruct((len(inputs.components),), jnp.uint32)
    inputs = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jnp.float32), inputs)
    # As for the built-in network, the device and the precision are not part of a run's identity.
    with use_cpu_device(), jax.enable_x64(False), jax.default_matmul_precision(None):
        traced = jax.jit(run_module).trace(inputs, seeds)
        stablehlo = traced.lower(lowering_platforms=("cpu",)).as_text()
    return compute_sha256([stablehlo.encode(), *_iterate_constants(traced.jaxpr)])


def _iterate_constants(jaxpr: Jaxpr) -> Iterator[bytes]:
    """Yields the constant arrays. The StableHLO takes large ones as arguments."""
    for constant in jaxpr.consts:
        is_key = jnp.issubdtype(jnp.result_type(constant), jax.dtypes.prng_key)
        yield np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes()
    for inner_jaxpr in subjaxprs(jaxpr):
        yield from _iterate_constants(inner_jaxpr)
