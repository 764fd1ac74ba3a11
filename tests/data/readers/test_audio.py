import os
import sys
import wave

import numpy as np
import pytest
import soundfile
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
    with pytest.raises(InputError, match=rf"a\.wav cannot be read as audio: .*{message}"):
        opened(WAVEFORM, tmp_path)


@pytest.mark.parametrize(
    ("name", "subtype", "error"),
    [
        ("a.flac", None, 1e-4),
        ("a.OGG", "VORBIS", 0.02),
        ("a.mp3", None, 0.02),
        ("a.wav", "ULAW", 0.02),
        ("a.wav", "GSM610", 0.1),
    ],
)
def test_compressed_formats_give_their_middle(tmp_path, name, subtype, error):
    sound = tone(16000, seconds=2) * np.linspace(0, 1, 32000)
    soundfile.write(tmp_path / name, sound, 16000, subtype)
    samples = in_order(WAVEFORM, tmp_path, seconds=0.5)
    np.testing.assert_allclose(gathered(samples)[0], sound[12000:20000], atol=error)
    assert samples.source.warnings == []


def test_formats_are_read_together_and_transcripts_that_cannot_be_scored_are_named(tmp_path):
    (chapter := tmp_path / "19" / "198").mkdir(parents=True)
    for name in ("a.flac", "b.wav"):
        soundfile.write(chapter / name, tone(16000), 16000)
    (chapter / "19-198.trans.txt").write_text("a NORTH\nb SOUTH\n")
    samples = in_order(WAVEFORM, tmp_path)
    np.testing.assert_allclose(gathered(samples), [tone(16000)] * 2, atol=1e-4)
    named = f"The labels in {chapter / '19-198.trans.txt'} are not scored"
    assert [text for text in opened(WAVEFORM, tmp_path).warnings if text.startswith(named)]


def test_a_format_that_is_not_read_is_named_when_its_transcript_is_refused(tmp_path):
    (tmp_path / "a.m4a").write_bytes(b"sound")
    (tmp_path / "a.txt").write_text("HELLO THERE\n")
    with pytest.raises(InputError, match=r"skipped 1: a\.m4a"):
        opened(WAVEFORM, tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_file_name_that_is_not_utf8(tmp_path):
    wavfile.write(tmp_path / os.fsdecode(b"caf\xe9.wav"), 16000, np.ones(2, np.float32))
    assert gathered(in_order(WAVEFORM, tmp_path)).tolist() == [[1, 1]]


def truncated(path, **options):
    soundfile.write(path, np.random.default_rng(0).normal(size=80000) / 8, 16000, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5])


@pytest.mark.parametrize(
    ("name", "options"), [("a.wav", {}), ("a.wav", {"format": "RF64"}), ("a.ogg", {}), ("a.mp3", {})]
)
def test_a_truncated_recording_is_named_and_its_rest_is_used(tmp_path, name, options):
    truncated(tmp_path / name, **options)
    samples = in_order(WAVEFORM, tmp_path)
    assert f"cut short: {name}." in samples.source.warnings[0]
    assert 16000 < gathered(samples).shape[1] < 50000


def test_a_truncated_flac_file_is_refused_on_opening(tmp_path):
    truncated(tmp_path / "a.flac")
    with pytest.raises(InputError, match=r"a\.flac cannot be read as audio: it is cut short"):
        opened(WAVEFORM, tmp_path)


def test_a_wav_file_from_a_pipe_states_no_length_and_is_whole(tmp_path):
    wavfile.write(tmp_path / "a.wav", 16000, np.ones(100, np.int16))
    content = bytearray((tmp_path / "a.wav").read_bytes())
    content[4:8] = content[40:44] = b"\xff" * 4
    (tmp_path / "a.wav").write_bytes(content)
    samples = in_order(WAVEFORM, tmp_path)
    assert (gathered(samples).shape, samples.source.warnings) == ((1, 100), [])
