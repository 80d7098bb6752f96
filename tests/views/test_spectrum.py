import numpy as np
import pytest

import workbench as wb


def wave(length, period):
    return np.sin(2 * np.pi * np.arange(length) / period)[:, None]


def test_each_layer_peaks_at_its_period_despite_a_first_token_spike(along_tokens):
    values = np.stack([wave(65, 8), wave(65, 4)])
    values[:, 0] = 3000
    array = along_tokens(values, ["layer", "token", "hidden"]).assign_coords(layer=[3, 7])
    peaks = wb.views.power_along_positions(array).idxmax("frequency")
    assert peaks.to_series().to_dict() == {3: 1 / 8, 7: 1 / 4}
    lines = wb.views.power_spectrum(array).axes[0].lines
    assert [line.get_xdata()[line.get_ydata().argmax()] for line in lines] == [1 / 8, 1 / 4]


def test_white_noise_has_its_variance_as_power_whatever_the_lengths(along_tokens):
    noise = np.random.default_rng(0).normal(5, 2, size=(152, 2000))
    power = wb.views.power_along_positions(along_tokens(noise, lengths=[100, 2, 50]))
    np.testing.assert_allclose(power[3:], 4, rtol=0.1)


def test_a_step_between_samples_is_no_signal(along_tokens):
    array = along_tokens(np.repeat([0, 100], 8)[:, None], lengths=[8, 8])
    assert wb.views.power_along_positions(array, skip_first=False).max() == 0


def test_too_few_or_scattered_tokens_are_refused(along_tokens):
    with pytest.raises(ValueError, match="at least 5 tokens"):
        wb.views.power_spectrum(along_tokens(wave(4, 2)))
    with pytest.raises(ValueError, match="consecutive positions"):
        wb.views.power_spectrum(along_tokens(wave(20, 4)).isel(token=slice(None, None, 2)))


def test_masked_scores_are_refused(along_tokens):
    with pytest.raises(ValueError, match="holds infinities"):
        wb.views.power_spectrum(along_tokens(np.where(np.tri(6), 1, -np.inf), ["token", "key"]))
