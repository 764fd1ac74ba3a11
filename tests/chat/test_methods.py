"""The parts of a chat model's quantization."""

import json
import shutil

import numpy as np
import pytest
import torch

from benchmarks.generated_decoder import VOCABULARY
from quantmill import InputError
from quantmill.chat import solver
from quantmill.chat.float_model import FloatModel
from quantmill.chat.folder import ExportFolder
from quantmill.chat.own_text import write_own_text
from quantmill.chat.packed import BlockFormat, PackedWeights
from quantmill.chat.rotary_tables import _formula
from quantmill.chat.runtime import Decoder
from quantmill.chat.sensitivity import kl_by_matrix
from quantmill.chat.sequential import quantize_layers
from quantmill.chat.template import ChatTokenizer
from tests.chat.models import kl, write_optimum
from tests.ops.running import one_node, run_in_runtime

CPU = torch.device("cpu")


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def four_bits(model):
    return {layer.matrix.key: BlockFormat(4, 32) for layer in model.layers[1:-1]}


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_packed_weights_mean_the_same_to_the_kernel(bits):
    weight, x, form = normal(96, 20) + 0.5, normal(3, 96), BlockFormat(bits, 32)
    packed = solver.nearest(weight, form)
    operands = [it.numpy() for it in (x, packed.values, packed.scales.float(), packed.zero_points)]
    node = one_node("MatMulNBits", operands, domain="com.microsoft", K=96, N=20, bits=bits, block_size=32)
    np.testing.assert_allclose(run_in_runtime(*node)[0], x @ packed.dequantized(), atol=1e-4)
    assert (packed.dequantized() - weight).abs().max() < packed.scales.max()
    assert form.bytes_of((96, 20)) == packed.values.nbytes + packed.scales.nbytes + packed.zero_points.nbytes


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gptq_halves_the_error_on_correlated_inputs(bits):
    x = normal(2000, 16) @ normal(16, 128) + normal(2000, 128)
    weight, form = normal(128, 24), BlockFormat(bits, 32)
    weight[:, 0], weight[:32, 1], x[:, 5] = 0, 1, 0
    fitted = solver.compensated(weight, solver.Feedback.of(solver.damped(x.T @ x, 0.01), 32), form).dequantized()
    assert (x @ (fitted - weight)).norm() < 0.55 * (x @ (solver.nearest(weight, form).dequantized() - weight)).norm()
    assert not fitted[:, 0].any()


def test_a_run_that_was_stopped_goes_on_to_the_same_weights(genai, tmp_path):
    model, ids = FloatModel(genai), np.random.default_rng(0).integers(0, VOCABULARY, (8, 32))
    weights, formats = PackedWeights(tmp_path), four_bits(model)

    def run():
        found = quantize_layers(model.segments(CPU), model.layers, formats, [ids], [ids[:1]], weights)
        return found, {key: weights[key].dequantized().tolist() for key in formats}

    whole, files = run(), [tmp_path / f"matrix-{key}.safetensors" for key in formats]
    for file in files[3:]:  # Between the two halves of a gated MLP.
        file.unlink()
    stamps = [file.stat().st_mtime_ns for file in files[:3]]
    assert run() == whole and [file.stat().st_mtime_ns for file in files[:3]] == stamps


def test_a_layers_estimated_kl_is_what_quantizing_it_alone_gives(genai, tmp_path):
    model, ids = FloatModel(genai), np.random.default_rng(0).integers(0, VOCABULARY, (32, 64))
    formats, exact = four_bits(model), Decoder(model.folder).start(32, 64)(ids)
    estimates = kl_by_matrix(model.segments(CPU), formats, np.split(ids, 4))
    for key, form in formats.items():
        (folder := tmp_path / key).mkdir()
        actual = Decoder(model.rounded_to_nearest({key: form}, folder)).start(32, 64)(ids)
        assert estimates[key] == pytest.approx(kl(exact, actual), rel=0.35)


def test_own_text_has_conversations_and_follows_the_models_distribution(tmp_path):
    model = FloatModel(write_optimum(tmp_path / "model", "single"))
    windows, tokenizer = write_own_text(model, 60, 100, seed=0), ChatTokenizer(model.folder).tokenizer
    conversations = [tokenizer.decode(row.tolist()) for row in windows[2::3]]
    assert all(text.startswith("user\n") for text in conversations)
    assert any("\nassistant\n" in text for text in conversations) and len(np.unique(windows, axis=0)) == 60
    prose = torch.tensor(windows[::3])
    logs = torch.tensor(Decoder(model.folder).start(20, 100)(prose.numpy())).log_softmax(-1)[:, 20:-1]
    surprise, entropy = -logs.gather(2, prose[:, 21:, None]).mean(), -(logs.exp() * logs).sum(-1).mean()
    assert abs(surprise - entropy) < 0.1 and entropy < -logs.mean() - 0.3


def test_a_template_cannot_reach_python_and_a_model_may_have_none(genai, tmp_path):
    folder = shutil.copytree(genai, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(InputError, match="chat template fails"):
        ChatTokenizer(ExportFolder.at(folder)).prompt("Hi")
    (folder / "chat_template.jinja").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({}))
    plain = ChatTokenizer(ExportFolder.at(folder))
    assert plain.tokenizer.decode(plain.prompt("Hi")) == "Hi"
    assert write_own_text(FloatModel(folder), 3, 16, seed=0).shape == (3, 16)


def test_rotary_tables_are_replaced_only_by_a_formula_that_gives_them():
    frequencies = (500000.0 ** -np.linspace(0, 1, 16, endpoint=False)).astype(np.float32)
    table = 1.2 * np.exp(1j * np.outer(np.arange(32768, dtype=np.float32), frequencies))
    found, amplitude = _formula(table)
    assert found.tolist() == frequencies.tolist() and amplitude == pytest.approx(1.2)
    table[100, 3] += 0.01
    assert _formula(table) is None
