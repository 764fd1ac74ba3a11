"""Speech models. The speech is synthetic: SST-2 sentences, spoken by the Piper voice that is itself in the zoo."""

import wave
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
from entry import Entry, Settings
from huggingface_hub import hf_hub_download

_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_RATE = 16000
_WORDS = 6
_PARTS = {"data.path": ("train", 40), "eval.path": ("dev", 16)}
_VAD_CHUNK, _VAD_CONTEXT = 512, 64


@cache
def voice() -> Any:
    from piper import PiperVoice

    repository, file = _VOICE
    ort.set_seed(0)  # The voice draws noise.
    return PiperVoice.load(hf_hub_download(repository, file), hf_hub_download(repository, f"{file}.json"))


@cache
def spoken(sentence: str) -> np.ndarray:
    sound = np.concatenate([chunk.audio_float_array for chunk in voice().synthesize(sentence)])
    length = round(len(sound) * _RATE / voice().config.sample_rate)
    return (np.fft.irfft(np.fft.rfft(sound), length) * length / len(sound)).astype(np.float32)


def recordings(entry: Entry, part: str, count: int) -> list[np.ndarray]:
    return [spoken(sentence) for sentence in entry.sentences(part, count, _WORDS)]


def save_wavs(entry: Entry, part: str, count: int) -> Path:
    folder = entry.fresh_folder(part)
    for index, sound in enumerate(recordings(entry, part, count)):
        save_wav(sound, folder / f"{index:04}.wav")
    return folder


def save_wav(sound: np.ndarray, path: Path) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, _RATE, 0, "NONE", ""))
        file.writeframes((np.clip(sound, -1, 1) * 32767).astype("<i2").tobytes())


def piper(entry: Entry) -> Settings:
    entry.copy_model(hf_hub_download(*_VOICE))
    config = voice().config
    scales = np.array([config.noise_scale, config.length_scale, config.noise_w_scale], np.float32)

    def feed(sentence: str) -> dict[str, np.ndarray]:
        ids = voice().phonemes_to_ids([phoneme for clause in voice().phonemize(sentence) for phoneme in clause])
        return {"input": np.array([ids], np.int64), "input_lengths": np.array([len(ids)], np.int64), "scales": scales}

    return {
        key: entry.save_feeds(part, map(feed, entry.sentences(part, count, _WORDS)))
        for key, (part, count) in _PARTS.items()
    }


def whisper_encoder(entry: Entry) -> Settings:
    from transformers import AutoFeatureExtractor, WhisperModel

    repository = "openai/whisper-tiny"
    example = {"input_features": torch.zeros(2, 80, 3000)}
    entry.export(lambda: WhisperModel.from_pretrained(repository).encoder, example, ["last_hidden_state"])
    extract = partial(AutoFeatureExtractor.from_pretrained(repository), sampling_rate=_RATE, return_tensors="np")
    settings: Settings = {}
    for key, (part, count) in _PARTS.items():
        path = settings[key] = entry.folder / f"{part}.npz"
        np.savez(path, input_features=extract(recordings(entry, part, count))["input_features"])
    return settings


def wav2vec2(entry: Entry) -> Settings:
    from transformers import AutoModelForCTC

    load = partial(AutoModelForCTC.from_pretrained, "facebook/wav2vec2-base-960h")
    entry.export(load, {"input_values": torch.zeros(2, _RATE)}, ["logits"], ("batch", "samples"))
    paths = {key: save_wavs(entry, part, count) for key, (part, count) in _PARTS.items()}
    return paths | {"data.standardize": "true", "data.seconds": 2}


def vad_feeds(model: Path, sounds: list[np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    """Stream speech and pauses through the float model, so that each chunk comes with its true state."""
    session = ort.InferenceSession(model)
    stream = np.concatenate([np.pad(sound, (_RATE, 0)) for sound in sounds])
    stream += np.random.default_rng(len(sounds)).normal(0, 0.003, len(stream)).astype(np.float32)
    state = np.zeros((2, 1, 128), np.float32)
    for start in range(_VAD_CONTEXT, len(stream) - _VAD_CHUNK, _VAD_CHUNK):
        chunk = stream[None, start - _VAD_CONTEXT : start + _VAD_CHUNK]
        feed = {"input": chunk, "state": state, "sr": np.array(_RATE, np.int64)}
        yield feed
        _, state = session.run(None, feed)


def silero_vad(entry: Entry) -> Settings:
    entry.copy_shipped_model("silero-vad", "silero_vad/data/silero_vad.onnx")
    settings: Settings = {}
    for key, (part, count) in _PARTS.items():
        feeds = list(vad_feeds(entry.model, recordings(entry, part, count)))
        settings[key] = entry.save_feeds(part, feeds[:: len(feeds) // 160][:160])
    return settings


MODELS = {"whisper-tiny-encoder": whisper_encoder, "wav2vec2-base": wav2vec2, "piper": piper, "silero-vad": silero_vad}
