"""A model file's record of a user's module, and the check of the module that `load` receives."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict

from glt_jax.errors import InputError
from glt_jax.inference.model import Model
from glt_jax.inference.pipeline import Params
from glt_jax.models.user_module import ModuleIdentity, describe_module

log = logging.getLogger(__name__)


def encode_module_record(model: Model) -> dict[str, Any] | None:
    """Returns the JSON record, or None for a built-in network. The keys are the format."""
    if model.user_module is None:
        return None
    name, attributes, sha256 = model.user_module.identity
    return {"name": name, "attributes": dict(attributes), "sha256": sha256}


def decode_module_record(record: Mapping[str, Any] | None) -> ModuleIdentity | None:
    """Inverts `encode_module_record`."""
    if record is None:
        return None
    return ModuleIdentity(
        record["name"], tuple(dict(record["attributes"]).items()), record["sha256"]
    )


def attach_module(
    model: Model, saved: ModuleIdentity | None, module: nn.Module | None, path: Path
) -> Model:
    """Returns ``model`` with ``module``, which must be the one that it was trained with.

    Args:
        model: As read from the file.
        saved: The file's record, or None for a built-in network.
        module: The argument of `load`.
        path: The file, for messages.
    """
    if saved is None:
        if module is not None:
            raise InputError(f"{path} has a built-in network, so module must be None.")
        return model
    if module is None:
        raise InputError(
            f"{path} has the parameters of your own module, {saved.format()}, and not its code. "
            "Pass the module again, in Python: glt_jax.load(path, module=...)."
        )
    name, attributes = describe_module(module)
    saved_values = dict(saved.attributes)  # The class may have gained attributes since.
    if name != saved.name or any(saved_values.get(key, text) != text for key, text in attributes):
        given = ModuleIdentity(name, attributes, sha256="")
        raise InputError(f"{path} needs module={saved.format()}, got {given.format()}.")

    user_module = model.pipeline.trace_module(module, model.fitted)
    model = dataclasses.replace(model, user_module=user_module)
    _check_parameter_shapes(model, path)
    if user_module.identity.sha256 != saved.sha256:
        log.warning(
            "%s does not compile to the code that trained %s. That is expected after an upgrade "
            "of JAX or Flax. If you changed the module, its predictions may be wrong.",
            name,
            path,
        )
    return model


def _check_parameter_shapes(model: Model, path: Path) -> None:
    def get_shapes(params: Params) -> dict[str, tuple[int, ...]]:
        return {name: np.shape(value) for name, value in flatten_dict(params, sep="/").items()}

    saved_shapes = get_shapes(model.params)
    shapes = get_shapes(
        jax.eval_shape(lambda: model.pipeline.init_params(jax.random.key(0), model.fitted))
    )
    for name in sorted({*saved_shapes, *shapes}):
        if saved_shapes.get(name) != shapes.get(name):
            raise InputError(
                f"The parameter {name!r} has the shape {saved_shapes.get(name)} in {path}, and "
                f"{shapes.get(name)} in module."
            )
