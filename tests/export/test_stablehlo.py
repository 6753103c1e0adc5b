import json
import subprocess
import sys

import numpy as np
from numpy.testing import assert_allclose

from glt_jax import cli

SCRIPT_WITHOUT_GLT_JAX = """
import pathlib, sys, jax, numpy as np
function = jax.export.deserialize(bytearray(pathlib.Path("model.jax").read_bytes()))
buffers = np.load("buffers.npy")
np.savez("outputs.npz", **function.call(buffers), alone=function.call(buffers[-1:])["forecast"])
assert not [name for name in sys.modules if name.startswith(("glt_jax", "flax"))]
"""


def test_an_export_predicts_the_same_with_jax_alone(run, model, frame, tmp_path, capsys):
    assert cli.main(["export", f"--model={run}", f"--out={tmp_path}/model.jax"]) == 0
    signature = json.loads(capsys.readouterr().out)
    values = frame[signature["channels"]].to_numpy("f4")
    end_indices = np.arange(100, 137)
    np.save(
        tmp_path / "buffers.npy",
        values[end_indices[:, None] + np.arange(1 - signature["history"], 1)],
    )
    subprocess.run([sys.executable, "-c", SCRIPT_WITHOUT_GLT_JAX], cwd=tmp_path, check=True)

    expected = model.predict(frame).loc[end_indices]
    with np.load(tmp_path / "outputs.npz") as outputs:
        for name in ("forecast", "p_leak"):
            assert_allclose(outputs[name], expected[name], rtol=1e-3, atol=1e-4)
        assert_allclose(outputs["probabilities"], expected.filter(like="p_class"), atol=1e-4)
        # An export has no state, so its interval keeps the calibrated bounds.
        low, middle, high = (
            model.fitted.scaling.compress(outputs[name].astype(float))
            for name in ("forecast_low", "forecast", "forecast_high")
        )
        is_unclipped = outputs["forecast_low"] > 0
        ratios = ((low - middle) / (high - middle))[is_unclipped]
        assert len(ratios) > 10
        assert_allclose(ratios, model.interval[0] / model.interval[1], rtol=1e-2)
        assert_allclose(outputs["alone"], outputs["forecast"][-1:], rtol=1e-6)
