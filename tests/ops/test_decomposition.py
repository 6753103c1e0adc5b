import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PyEMD import CEEMDAN, EMD

from glt_jax import ceemdan
from glt_jax.features.reference_ceemdan import compute_pyemd_components
from glt_jax.ops import compilation
from glt_jax.ops.ceemdan.decomposition import compute_noise_modes, decompose_signals
from glt_jax.ops.ceemdan.sifting import extract_converged_mode, extract_first_mode

KEY = jax.random.key(0)


def generate_signals(count, length, seed=0):
    """Interleaves white noise, random walks and integrated walks, which have few extrema."""
    x = np.random.default_rng(seed).normal(size=(count, length))
    x[1::3] = x[1::3].cumsum(1)
    x[2::3] = x[2::3].cumsum(1).cumsum(1)
    return x


@pytest.mark.parametrize("length", [7, 12, 33, 64])
def test_sifting_matches_pyemd_for_every_end_condition(float64, length):
    x = generate_signals(300, length)
    modes, has_modes = jax.jit(extract_first_mode, static_argnums=1)(x.T, 3)
    assert 0.2 < has_modes.mean() < 1
    for signal, mode, has_mode in zip(x, np.array(modes).T, np.array(has_modes), strict=True):
        emd = EMD(FIXE=3)
        emd(signal, max_imf=1)
        assert has_mode == len(emd.imfs)
        assert_allclose(mode, emd.imfs.sum(0), atol=1e-10)


@pytest.mark.parametrize(("length", "sifts", "epsilon"), [(64, 10, 0.2), (101, 3, 0.005)])
def test_ceemdan_matches_pyemd_given_the_same_noise(float64, length, sifts, epsilon):
    """PyEMD draws and decomposes the noise itself here."""
    x = generate_signals(12, length)[np.arange(12) % 3 < 2]
    imf_counts = []
    noise = np.random.RandomState(7).normal(size=(6, length))
    actual = decompose_signals(
        x, compute_noise_modes(noise, num_imfs=4, sifts=sifts), sifts=sifts, epsilon=epsilon
    )
    for signal, components in zip(x, np.array(actual), strict=True):
        expected = CEEMDAN(6, epsilon, parallel=False, FIXE=sifts, seed=7)(signal, max_imf=4)
        assert_allclose(components[: len(expected) - 1], expected[:-1], atol=1e-9, rtol=0)
        assert_allclose(components[-1], expected[-1], atol=1e-9, rtol=0)
        assert not components[len(expected) - 1 : -1].any()
        imf_counts.append(len(expected) - 1)
    assert max(imf_counts) == 4


def test_the_stopping_rule_matches_pyemds_default(float64):
    """PyEMD's rule depends on a signal's mean, so some of these have a large one."""
    x = generate_signals(12, 48)[np.arange(12) % 3 < 2] + np.tile([0, 0, 5, -300], 2)[:, None]
    noise = np.random.RandomState(7).normal(size=(4, 48))
    modes = compute_noise_modes(noise, num_imfs=3, sifts=None)
    actual = decompose_signals(x - x[:, :1], modes, sifts=None, epsilon=0.2, offsets=x[:, 0])
    for signal, components in zip(x, np.array(actual), strict=True):
        expected = CEEMDAN(4, 0.2, parallel=False, seed=7)(signal, max_imf=3)
        assert_allclose(components[: len(expected) - 1], expected[:-1], atol=1e-9, rtol=0)
        assert_allclose(components[-1] + signal[0], expected[-1], atol=1e-9, rtol=0)


def test_the_stopping_rules_derivatives_match_finite_differences(float64):
    x, direction = (generate_signals(30, 16, seed).T for seed in (0, 1))

    def extract_mode(x):
        return extract_converged_mode(x, np.zeros(30))[0]

    @jax.jit
    def compute_derivatives(x):
        mode, apply_jvp = jax.linearize(extract_mode, x)
        return mode, apply_jvp(direction), jax.linear_transpose(apply_jvp, x)(direction)[0]

    mode, tangent, gradient = jax.device_get(compute_derivatives(x))
    assert 0.2 < mode.any(0).mean() < 1
    expected = (jax.device_get(compute_derivatives(x + 1e-7 * direction))[0] - mode) / 1e-7
    assert_allclose(tangent, expected, atol=1e-6)
    assert_allclose((gradient * direction).sum(0), (expected * direction).sum(0), atol=1e-5)


def test_float32_agrees_with_the_reference_backend_on_nearly_all_windows():
    x = generate_signals(30, 64).astype("f4")
    modes = compute_noise_modes(jax.random.normal(KEY, (4, 64)), num_imfs=4, sifts=3)
    actual = decompose_signals(x, modes, sifts=3, epsilon=0.2)
    expected = compute_pyemd_components(x, modes, sifts=3, epsilon=0.2)
    assert not expected[:, 3].any(1).all()  # Some windows have fewer than 4 IMFs.
    assert np.quantile(np.abs(actual - expected).max((1, 2)) / x.std(1), 0.9) < 1e-4


def test_three_tones_separate():
    times = np.arange(1001)
    tones = np.array([np.sin(2 * np.pi * times / period) for period in (8, 40, 200)])
    components = np.array(ceemdan(tones.sum(0), KEY, num_imfs=6, sifts=10, epsilon=0.02))
    interior = slice(100, -100)
    correlations = np.corrcoef(
        tones[:, interior], components[:, interior] + 1e-9 * times[interior]
    )[:3, 3:]
    assert (correlations.max(1) > 0.95).all()
    assert (np.diff(correlations.argmax(1)) > 0).all()
    assert_allclose(components.sum(0), tones.sum(0), atol=1e-5)


def test_a_window_is_the_same_alone_and_in_any_batch():
    x = generate_signals(1000, 64).astype("f4")
    batched = np.array(ceemdan(x, KEY))
    assert_array_equal([ceemdan(row, KEY) for row in x], batched)
    assert_array_equal(
        ceemdan(x[::-1].reshape(10, 100, 64), KEY).reshape(batched.shape)[::-1], batched
    )


def test_constant_and_nan_windows_do_not_affect_other_windows():
    x = generate_signals(4, 64).astype("f4")
    expected = ceemdan(x, KEY)
    x[0], x[1, 5] = 0.1, np.nan
    components = np.array(ceemdan(x, KEY))
    assert_array_equal(components[0], np.outer([0, 0, 0, 0, 1], x[0]))
    assert np.isnan(components[1]).all()
    assert_array_equal(components[2:], expected[2:])


def test_a_large_offset_costs_no_precision():
    x = generate_signals(4, 64)[0]
    assert_allclose(ceemdan(x + 300_000, KEY)[:-1], ceemdan(x, KEY)[:-1], atol=1e-5)


def test_a_trend_is_left_in_the_residue():
    ramp = np.arange(64.0)
    assert_array_equal(ceemdan(ramp, KEY, epsilon=0.005), np.outer([0, 0, 0, 0, 1], ramp))


def test_ceemdan_runs_under_jit_and_vmap():
    x = generate_signals(3, 20).astype("f4")
    run_ceemdan = functools.partial(ceemdan, key=KEY, num_imfs=2, trials=3)
    assert_allclose(jax.jit(jax.vmap(run_ceemdan))(x), run_ceemdan(x), atol=1e-4)


@pytest.mark.parametrize("length", [64, 65_536])
def test_the_compiler_hint_changes_nothing(float64, monkeypatch, length):
    x = generate_signals(3, length)[:2].T
    sift_signals = jax.jit(lambda x: extract_first_mode(x, 2)[0])
    assert "small_call" in sift_signals.lower(x).as_text()
    with_hint = sift_signals(x)
    monkeypatch.setattr(compilation, "set_xla_metadata", lambda result, **_: result)
    jax.clear_caches()
    assert "small_call" not in sift_signals.lower(x).as_text()
    assert_allclose(sift_signals(x), with_hint, atol=1e-9)
    jax.clear_caches()
