"""Chat models from end to end, through the Python API."""

import html
import json
import shutil
from fnmatch import fnmatch

import httpx
import huggingface_hub
import numpy as np
import onnx
import pytest
import torch

import quantmill
from benchmarks.generated_decoder import VOCABULARY, WIDTH, write_checkpoint, write_config
from quantmill import InputError
from quantmill.chat import source, verification
from quantmill.chat.feeds import Feeds
from quantmill.chat.folder import ExportFolder
from quantmill.chat.runtime import Decoder
from quantmill.data.io.tokenizer import Tokenizer
from quantmill.ort_session import open_session
from quantmill.settings.run import POOR_KL
from quantmill.settings.saved_config import read_saved
from tests.chat.models import TEXT, bits_of, genai_logits, kl, quantized, with_type, write_optimum

IDS = np.random.default_rng(0).integers(2, VOCABULARY, (4, 48))
MARKUP = "<script>alert(1)</script>"
COMMIT = "c" * 40


@pytest.fixture(scope="module")
def result(genai, tmp_path_factory):
    return quantized(genai, tmp_path_factory.mktemp("result"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Folders by repository, which the hub's client copies as its patterns say."""
    repositories = {}

    def download(repository, revision, allow_patterns, **options):
        if isinstance(folder := repositories.get(repository, OSError("404 Client Error")), Exception):
            raise folder
        (snapshot := tmp_path / repository / COMMIT).mkdir(parents=True, exist_ok=True)
        for name in (file.relative_to(folder) for file in folder.rglob("*") if file.is_file()):
            if any(fnmatch(name.as_posix(), it) for it in allow_patterns) and not (snapshot / name).exists():
                (snapshot / name).parent.mkdir(exist_ok=True)
                shutil.copy(folder / name, snapshot / name)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return repositories


@pytest.mark.slow
def test_a_hub_name_becomes_a_folder_that_genai_chats_with(hub, tmp_path):
    hub["owner/tiny"] = write_checkpoint(tmp_path / "untied", tie_word_embeddings=False)
    (tmp_path / "untied" / "pytorch_model.bin").write_text("a pickle")
    done = quantized("hf://owner/tiny", out := tmp_path / "out")
    assert read_saved(out / "config.yaml").model.path == f"hf://owner/tiny@{COMMIT}"
    assert not list((tmp_path / "owner").rglob("*.bin")) and done.metrics["kl"] < 0.05

    import onnxruntime_genai as genai
    from transformers import AutoModelForCausalLM

    tokenizer = genai.Tokenizer(genai.Model(str(out)))
    prompt = tokenizer.apply_chat_template(json.dumps([{"role": "user", "content": "Hi"}]), add_generation_prompt=True)
    assert prompt == "<|start|>user\nHi<|end|>\n<|start|>assistant\n"
    ids = tokenizer.encode(prompt).tolist()
    original = AutoModelForCausalLM.from_pretrained(tmp_path / "untied", dtype=torch.float32)
    assert 0 < kl(original(torch.tensor([ids])).logits[0].detach(), genai_logits(out, ids)) < 0.08


def test_the_metrics_are_those_of_decoding_in_genai(genai, tmp_path):
    metrics = quantized(genai, tmp_path, eval={"input_ids": IDS}).metrics
    exact, actual = (np.stack([genai_logits(folder, ids) for ids in IDS]) for folder in (genai, tmp_path))
    assert metrics["kl"] == pytest.approx(kl(exact, actual), rel=0.03)
    assert metrics["decode_kl"] == pytest.approx(kl(exact[:, -16:], actual[:, -16:]), rel=0.05)
    assert metrics["same_top_token"] == pytest.approx(100 * (exact.argmax(-1) == actual.argmax(-1)).mean(), abs=2)
    for name, logits in (("float_score", exact), ("score", actual)):
        loss = torch.nn.functional.cross_entropy(torch.tensor(logits[:, :-1]).mT, torch.tensor(IDS[:, 1:]))
        assert metrics[name] == pytest.approx(loss.exp().item(), rel=0.01)
    assert metrics["speedup"] == metrics["decode_tokens_per_s"] / metrics["float_decode_tokens_per_s"]
    assert metrics["size_mb"] == (tmp_path / "model.onnx").stat().st_size / 1e6


def test_every_layer_has_an_integer_kernel_and_a_tied_table_is_stored_once(result):
    graph = onnx.load(result.model_path).graph
    op_types = [node.op_type for node in graph.node]
    assert (op_types.count("MatMulNBits"), op_types.count("GatherBlockQuantized")) == (11, 1)
    assert "MatMul" not in op_types
    large = [item for item in graph.initializer if np.prod(item.dims) >= VOCABULARY * WIDTH]
    assert [item.data_type for item in large] == [onnx.TensorProto.UINT8]
    assert not any(item.name in ("cos_cache", "sin_cache") for item in graph.initializer)
    assert result.metrics["kl"] == pytest.approx(result.metrics["simulated_kl"], rel=0.3)


def test_refinement_and_more_bits_each_lower_the_kl(genai, result, tmp_path):
    found = {
        name: quantized(genai, tmp_path / name, **settings).metrics
        for name, settings in dict(
            nearest=dict(refine="none"), w2=dict(precision="w2"), w8=dict(precision="w8")
        ).items()
    }
    assert result.metrics["kl"] < 0.6 * found["nearest"]["kl"]
    assert found["w8"]["kl"] * 10 < result.metrics["kl"] < found["w2"]["kl"] / 5
    assert found["w2"]["size_mb"] < result.metrics["size_mb"] < found["w8"]["size_mb"]
    assert found["w2"]["kl"] == pytest.approx(found["w2"]["simulated_kl"], rel=0.3)
    assert found["w2"]["kl"] > POOR_KL and "Far from the float model" in (tmp_path / "w2" / "report.html").read_text()


def test_a_seed_gives_the_same_bytes_and_a_second_run_replaces_the_first(genai, result, tmp_path):
    other = quantized(genai, tmp_path, verify="none", seed=1).model_path.read_bytes()
    assert "Not verified" in (tmp_path / "report.html").read_text()
    again = quantized(genai, tmp_path, verify="none").model_path.read_bytes()
    assert again == result.model_path.read_bytes() != other


def test_another_models_run_leaves_no_stale_file(result, tmp_path):
    shutil.copytree(result.output_dir, out := tmp_path / "out")
    done = quantized(write_optimum(tmp_path / "model", "split"), out, verify="none")
    assert sorted(file.name for file in out.iterdir()) == sorted(done.files) and "genai_config.json" not in done.files


@pytest.mark.parametrize("dtype", [onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16])
def test_a_half_precision_folder_becomes_one_for_the_cpu(genai, tmp_path, dtype):
    quantized(with_type(genai, tmp_path / "half", dtype), tmp_path / "out", precision="w8")
    assert kl(genai_logits(genai, IDS[0]), genai_logits(tmp_path / "out", IDS[0])) < 0.005


@pytest.mark.parametrize("layout", ["single", "split", "merged"])
def test_an_optimum_export_stays_one(hub, tmp_path, layout):
    hub["owner/export"] = model = write_optimum(tmp_path / "model", layout)
    done = quantized("hf://owner/export", out := tmp_path / "out")
    assert done.output_dir == str(out) and done.model_path.is_file() and done.metrics["size_ratio"] > 5
    for file in (file for file in model.rglob("*") if file.is_file()):
        twin = out / file.relative_to(model)
        if file.suffix == ".onnx":
            before, after = ([str(port) for port in it.get_inputs()] for it in map(open_session, (file, twin)))
            assert before == after
        else:
            assert twin.read_bytes() == file.read_bytes()
    exact = Decoder(ExportFolder.at(model)).start(4, 48)(IDS)
    step = Decoder(ExportFolder.at(out)).start(4, 48)
    actual = np.concatenate([step(IDS[:, [place]]) for place in range(48)], 1)
    assert 0 < kl(exact, actual) < 0.03


def test_the_users_text_is_mixed_with_the_models(genai, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT)
    for share, given, own in ((0.5, 16, " and 16 windows that"), (0, 32, ", of"), (0.75, 8, " and 24 windows that")):
        done = quantized(genai, tmp_path / "out", text, data__generated_share=share)
        assert f"on {given} windows of the given text{own}" in done.notes[0] and not done.warnings
    few = quantized(genai, tmp_path / "out", ["One short line."], verify="none")
    assert "on 1 window of the given text and 31 windows that" in few.notes[0]


def test_conversations_are_read_through_the_chat_template(genai, tmp_path):
    turns = [[("user", f"What is {number} times 7?"), ("assistant", f"{number * 7}")] for number in range(40)]
    rows = [{"title": "a sum", "messages": [dict(role=role, content=text) for role, text in it]} for it in turns]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "chats.txt").write_text(
        "".join(f"<|start|>{role}\n{text}<|end|>\n" for it in turns for role, text in it)
    )
    one, other = (quantized(genai, tmp_path / it, tmp_path / f"chats.{it}", verify="none") for it in ("jsonl", "txt"))
    assert one.model_path.read_bytes() == other.model_path.read_bytes() and not one.warnings


@pytest.mark.parametrize("given", [dict(data=["Hello there, world."]), dict(data=[TEXT], eval=[TEXT[:400]])])
def test_no_kl_gate_is_met_on_the_calibration_text(genai, tmp_path, given):
    with pytest.raises(
        quantmill.GateError, match="KL could not be measured, as the evaluation samples include"
    ) as miss:
        quantized(genai, tmp_path, **given, data__generated_share=0, data__samples=128, gate__max_kl=1)
    assert miss.value.result.metrics["evidence_flaws"] == 1


def test_a_size_below_the_precisions_names_the_remedy(genai, tmp_path):
    with pytest.raises(quantmill.GateError) as miss:
        quantized(genai, tmp_path, search="auto", gate__max_size_mb=0.01, refine="none")
    assert any("Start from a lower precision" in warning for warning in miss.value.result.warnings)


def test_a_search_fills_a_size_and_its_overrides_give_the_file_again(genai, result, tmp_path):
    limit = result.metrics["size_mb"] + 0.022
    done = quantized(genai, tmp_path / "a", search="auto", gate__max_size_mb=limit)
    assert result.metrics["size_mb"] + 0.01 < done.metrics["size_mb"] <= limit
    assert done.metrics["kl"] < 0.75 * result.metrics["kl"] and set(bits_of(tmp_path / "a").values()) == {4, 8}
    overrides = [vars(item) for item in read_saved(tmp_path / "a" / "config.yaml").overrides]
    again = quantized(genai, tmp_path / "b", overrides=overrides, verify="none")
    assert again.model_path.read_bytes() == done.model_path.read_bytes()


def test_a_kl_gate_is_missed_without_a_search_and_met_with_one(genai, result, tmp_path):
    bound = result.metrics["kl"] / 2
    with pytest.raises(quantmill.GateError, match=r"gate\.max_kl=.* is missed"):
        quantized(genai, tmp_path, gate__max_kl=bound)
    assert quantized(genai, tmp_path, gate__max_kl=bound, search="auto").metrics["kl"] <= bound
    assert 4 in bits_of(tmp_path).values() and "Meets its gate" in (tmp_path / "report.html").read_text()


def test_layers_fall_back_where_the_kl_is_poor(genai, tmp_path):
    shutil.copytree(genai, sharp := tmp_path / "sharp")
    model = onnx.load(genai / "model.onnx")
    for gain in (item for item in model.graph.initializer if "layernorm" in item.name):
        gain.CopyFrom(onnx.numpy_helper.from_array(3 * onnx.numpy_helper.to_array(gain), gain.name))
    onnx.save(model, sharp / "model.onnx")
    plain, raised = quantized(sharp, tmp_path / "a", search__floor_db=None), quantized(sharp, tmp_path / "b")
    assert plain.metrics["kl"] > POOR_KL and "The KL from the float model is" in plain.warnings[0]
    assert raised.metrics["kl"] < 0.8 * plain.metrics["kl"] and "default fallback" in raised.notes[-1]
    assert plain.metrics["size_mb"] < raised.metrics["size_mb"] <= 1.25 * plain.metrics["size_mb"]


def test_overrides_set_a_layers_precision(genai, tmp_path):
    overrides = [dict(name="*up_proj*", precision="float"), dict(name="*layers.0/attn/o_proj*", precision="w8")]
    metrics = quantized(genai, tmp_path, overrides=overrides).metrics
    bits = [bits_of(tmp_path)[f"/model/layers.{it}_proj/MatMul"] for it in ("1/mlp/up", "0/attn/o", "1/attn/o")]
    assert bits == [None, 8, 4] and metrics["kl"] == pytest.approx(metrics["simulated_kl"], rel=0.3)


def test_the_report_shows_both_answers_as_text(genai, tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "_PROMPTS", [MARKUP])
    decode = Tokenizer.decode
    monkeypatch.setattr(Tokenizer, "decode", lambda self, ids: MARKUP + decode(self, ids))
    quantized(genai, tmp_path, refine="none")
    page, shown = (tmp_path / "report.html").read_text(), html.escape(MARKUP)
    answers = [part.partition("</p>")[0] for part in page.split('<p class="answer">')[1:]]
    assert len(answers) == 2 and all(it.startswith(shown) and it != shown for it in answers)
    assert "<script" not in page and 'id="again"' in page


def test_the_plan_simulates_the_file(result):
    plan, folder = result.plan, ExportFolder.at(result.model_path.parent)
    assert plan.operations["/model/layers.0/attn/o_proj/MatMul"].inputs[1].policy.bits == 4
    simulated = quantmill.TorchExecutor(plan).run(Feeds.of(folder, folder.prompt_graph).prompt(IDS))["logits"]
    assert kl(simulated, Decoder(folder).start(4, 48)(IDS)) < result.metrics["kl"] / 10
    with pytest.raises(InputError, match="plan of a chat model"):
        quantmill.export(plan, [TEXT])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(target="openvino"), "Use target=onnxruntime"),
        (dict(precision="w8a16"), "Use w2, w4 or w8"),
        (dict(precision="w3"), "Use w2, w4 or w8"),
        (dict(train="lsq"), "train=lsq is not available"),
        (dict(gate__min_sqnr_db=20), "State gate.max_kl"),
        (dict(search="auto", gate__min_speedup=2), "State one of them"),
        (dict(data__max_length=1000), "give 8 to 128"),
        (dict(data__generated_share=0), "no text to calibrate on"),
        (dict(data__generated_share=2), "a share from 0 to 1"),
        (dict(overrides=[dict(name="absent")]), "matches nothing"),
        (dict(data={"input_ids": IDS + VOCABULARY}), "outside the model's vocabulary"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(genai, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        quantized(genai, tmp_path, **settings)


def test_a_model_that_cannot_be_used_is_refused(hub, checkpoint, genai, result, tmp_path, monkeypatch):
    def refused(model, message, out=tmp_path / "out"):
        with pytest.raises(InputError, match=message):
            quantized(model, out)

    response = httpx.Response(403, request=httpx.Request("GET", "http://localhost"))
    hub["owner/gated"] = huggingface_hub.errors.GatedRepoError("403", response=response)
    refused("hf://owner/gated", "is gated. Accept its terms")
    refused("hf://owner/absent", "Cannot download owner/absent")
    refused("owner/name", "is hf://OWNER/NAME or a folder with a config.json, and owner/name is not there")
    refused(checkpoint / "model.safetensors", "is no such folder")
    refused(result.output_dir, "already quantized")
    refused(checkpoint, "would overwrite the float model", checkpoint)
    refused(genai, "does not recognize as its own", checkpoint)
    hub["owner/other"] = other = shutil.copytree(checkpoint, tmp_path / "other")
    write_config(other, architectures=["BertModel"])
    refused("hf://owner/other", "a model but no data")
    assert not list((tmp_path / "owner").rglob("*.safetensors"))
    write_config(other, quantization_config={"bits": 4})
    refused(other, "already quantized")
    write_config(other)
    (other / "tokenizer.json").unlink()
    refused(other, "has no tokenizer.json")
    (other / "model.safetensors").rename(other / "pytorch_model.bin")
    refused(other, "Pickled weights")
    installed = source.version
    monkeypatch.setattr(source, "version", lambda name: installed(f"absent-{name}"))
    refused(checkpoint, r"pip install '\.\[chat\]'")


@pytest.mark.slow
def test_an_unknown_architecture_is_named(tmp_path):
    with pytest.raises(InputError, match="does not know the architecture NovelForCausalLM"):
        quantized(write_checkpoint(tmp_path / "model", architectures=["NovelForCausalLM"]), tmp_path / "out")


@pytest.mark.slow
def test_a_models_own_code_runs_only_with_trust(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = write_checkpoint(tmp_path / "model", model_type="own", auto_map={"AutoConfig": "own.Config"})
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nraise RuntimeError('it ran')\n")
    with pytest.raises(InputError, match=r"add model\.trust=true"):
        quantized(model, tmp_path / "out")
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match="RuntimeError: it ran"):
        quantized(model, tmp_path / "out", model__trust=True)
