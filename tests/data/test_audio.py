import wave

import numpy as np
import pytest
from scipy.io import wavfile

from quantmill.errors import InputError
from tests.data.builders import gathered, in_order, model, opened, spec

WAVEFORM = model(spec("x", "n", "t"))


def tone(rate, seconds=0.1, pitch=440):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(round(rate * seconds)) / rate)


@pytest.mark.parametrize(
    "stored",
    [
        (tone(16000) * 2**7 + 128).round().astype(np.uint8),
        (tone(16000) * 2**15).astype(np.int16),
        (tone(16000) * 2**31).astype(np.int32),
        tone(16000).astype(np.float32),
        np.stack([2 * tone(16000), 0 * tone(16000)], axis=1),
    ],
)
def test_sample_formats_and_channels(tmp_path, stored):
    wavfile.write(tmp_path / "a.wav", 16000, stored)
    np.testing.assert_allclose(gathered(in_order(WAVEFORM, tmp_path))[0], tone(16000), atol=2**-8)


def test_24_bits(tmp_path):
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 3, 16000, 0, "NONE", ""))
        file.writeframes(b"".join(value.to_bytes(3, "little", signed=True) for value in (2**22, -(2**21), 1)))
    assert gathered(in_order(WAVEFORM, tmp_path / "a.wav")).tolist() == [[0.5, -0.25, 2**-23]]


def test_another_rate_is_resampled(tmp_path):
    wavfile.write(tmp_path / "a.wav", 44100, tone(44100))
    np.testing.assert_allclose(gathered(in_order(WAVEFORM, tmp_path))[0, 20:-20], tone(16000)[20:-20], atol=2e-3)


def test_a_long_clip_gives_its_middle_and_a_short_one_is_padded(tmp_path):
    wavfile.write(tmp_path / "a.wav", 16000, np.arange(8, dtype=np.float32))
    wavfile.write(tmp_path / "b.wav", 16000, np.ones(2, np.float32))
    assert gathered(in_order(model(spec("x", "n", 1, 4)), tmp_path)).tolist() == [[[2, 3, 4, 5]], [[1, 1, 0, 0]]]
    batches = in_order(WAVEFORM, tmp_path, seconds=6 / 16000).batches()
    assert [batch.inputs["x"].tolist() for batch in batches] == [[[1, 2, 3, 4, 5, 6]], [[1, 1]]]


def test_the_usual_companions_of_a_waveform(tmp_path):
    wavfile.write(tmp_path / "a.wav", 8000, tone(8000) + 0.1)
    inputs = spec("input_values", "n", "t"), spec("attention_mask", "n", "t", dtype="int64"), spec("sr", dtype="int64")
    (batch,) = in_order(model(*inputs), tmp_path, sample_rate=8000).batches()
    sound = batch.inputs["input_values"]
    assert (sound.mean(), sound.std()) == pytest.approx((0, 1), abs=1e-5)
    assert (batch.inputs["attention_mask"].tolist(), batch.inputs["sr"]) == ([[1] * 800], 8000)


def test_whisper_gets_log_mel_features(tmp_path):
    wavfile.write(tmp_path / "a.wav", 16000, tone(16000, seconds=1, pitch=1000))
    features = gathered(in_order(model(spec("input_features", "n", 80, 3000)), tmp_path), "input_features")
    assert features.shape == (1, 80, 3000)
    # 1 kHz is 15 mel, and 81 steps reach 45.2 mel at 8 kHz: step 27, which is the centre of band 26.
    assert features[0, :, 50].argmax() == 26
    assert features.max() - features[0, :, -1] == pytest.approx(2)  # Silence lies 80 dB down.


@pytest.mark.parametrize(("keep", "message"), [(0, "cut short"), (30, "cut short"), (44, "no sound")])
def test_a_broken_file_is_named(tmp_path, keep, message):
    wavfile.write(tmp_path / "a.wav", 16000, np.ones(100, np.int16))
    (tmp_path / "a.wav").write_bytes((tmp_path / "a.wav").read_bytes()[:keep])
    with pytest.raises(InputError, match=rf"a\.wav cannot be read as WAV: .*{message}"):
        opened(WAVEFORM, tmp_path)
