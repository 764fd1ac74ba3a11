"""From the words of a command line to settings. Nothing here needs Prefect, MLflow or torch."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
import yaml

from quantmill.credentials import redact
from quantmill.errors import InputError
from quantmill.flows.cli.help import help_text
from quantmill.flows.config.arguments import GROUPS, setting_names
from quantmill.flows.config.composition import composing, settings_from
from quantmill.flows.config.session import Sources
from quantmill.flows.sweep.plan import plan_trials
from quantmill.pipeline.outputs import write_outputs
from quantmill.settings import Settings, build, choice, choice_names
from quantmill.settings.methods import REGISTRIES

ODD_NAMES = [
    "my model.onnx",
    "a,b.onnx",
    "lr=0.1",
    "run [2] (copy) {x}",
    "größe 模型",
    "it's",
    'say "hi"',
    "'quoted",
    "${HOME}",
    "\\${x}",
    "back\\slash\\",
    "2024",
    "true",
    "???",
    "~tilde",
    "#1 *",
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def settings_of(*words, saved=None):
    with composing(words, Sources(saved)) as job:
        return job.settings()


def trials_of(*words):
    with composing(words, Sources(), multirun=True) as job:
        return plan_trials(job.overrides)


def save(settings):
    write_outputs(Path(), Path("no export"), {}, settings)
    return Path("config.yaml").absolute()


def test_the_defaults_are_those_of_the_python_api(tmp_path):
    expected = build(Settings, {"target": choice("target", "onnxruntime"), "output_dir": str(tmp_path / "out")})
    assert settings_of() == expected


@pytest.mark.parametrize(("group", "name"), [(g, n) for g in GROUPS if g != "experiment" for n in choice_names(g)])
def test_every_choice_composes(group, name):
    words = [f"precision={choice(group, name)['precisions'][0]}"] if name == "onnxruntime-cuda" else []
    section = dataclasses.asdict(getattr(settings_of(f"{group}={name}", *words), group))
    expected = REGISTRIES[group].canonical(name) if group in REGISTRIES else name
    assert section["name" if group == "target" else "method"] == expected


@pytest.mark.parametrize("word", ["+experiment=minilm", "experiment=minilm"])
def test_minilm_brings_its_own_sentences_unless_given_others(word, tmp_path):
    settings = settings_of(word)
    assert settings.model.path == "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
    assert len(set(Path(settings.data.path).read_text(encoding="utf-8").splitlines())) >= 250
    assert settings_of("data.path=mine.txt", word).data.path == str(tmp_path / "mine.txt")


def test_values_keep_their_types_and_the_last_one_given_stands():
    settings = settings_of(
        "train=pact", "train=lsq", "+train.steps=5", "train.clip_penalty=1e-3", "overrides=[{name: '/fc[12]/*'}]"
    )
    assert (settings.train.method, settings.train.steps, settings.train.clip_penalty) == ("lsq", 5, 0.001)
    assert [override.name for override in settings.overrides] == ["/fc[12]/*"]


@pytest.mark.parametrize("name", ODD_NAMES)
def test_a_path_is_text_and_survives_being_saved(name, tmp_path, monkeypatch):
    settings = settings_of(f"model.path={name}", f"data.path={name}", f"output_dir={name}")
    assert settings.model.path == settings.data.path == settings.output_dir == str(tmp_path / name)
    saved = save(settings)
    monkeypatch.chdir(tmp_path.parent)
    assert settings_of(saved=saved) == settings


@pytest.mark.parametrize("name", ODD_NAMES)
def test_a_path_is_text_in_a_sweep(name, tmp_path):
    (tmp_path / name).touch()
    [trial] = trials_of(f"model.path={name}", f"output_dir=to {name}")
    assert trial.settings.model.path == str(tmp_path / name)
    assert Path(trial.settings.output_dir).parent == tmp_path / f"to {name}"


def test_quotes_the_home_folder_and_uris_mean_what_they_say(tmp_path):
    settings = settings_of("model.path=models:/net@champion", "data.path='a,b'", "output_dir=~/out")
    assert (settings.model.path, settings.data.path) == ("models:/net@champion", str(tmp_path / "a,b"))
    assert settings.output_dir == str(Path.home() / "out")


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("precison=w8a8", "no setting precison. Did you mean precision"),
        ("tran=lsq", "no setting tran. Did you mean train"),
        ("trian.steps=4", "Did you mean train.steps"),
        ("steps=4", "Did you mean train.steps"),
        ("train.stesp=4", "no setting train.stesp. Did you mean steps"),
        ("+train.typo=4", "no setting train.typo"),
        ("train={typo: 4}", "train cannot be"),
        ("model={pth: a}", "no setting model.pth. Did you mean path"),
        ("train=lsqq", "Did you mean lsq"),
        ("train.method=pakt", "Did you mean pact"),
        ("+experiment=minlm", "Did you mean minilm"),
        ("precision=w4a4", "does not run on target=onnxruntime"),
        ("train.steps=many", "Give a whole number"),
        ("train=lsq,pact", "Add -m"),
        ("model=m.onnx", "Set one of its keys: path"),
        ("overrides=[{nme: a}]", "Did you mean name"),
        ("overrides=[{name: a(1)", "cannot be read"),
        ("seed=${nothing}", "'nothing' not found"),
        ("output_dir=", "output_dir is empty"),
        ("output_dir=caf\udce9", "not text in this locale"),
        ("hydra.run.dri=x", "no setting hydra.run.dri. Did you mean dir"),
        ("+hydra.job.chdri=true", "no setting hydra.job.chdri. Did you mean chdir"),
        ("hydra.job.chdir=perhaps", "hydra.job.chdir=perhaps.*not a valid bool"),
        ("hydra.verbose=true", "prints its own log"),
        ("hydra.searchpath=[absent]", "names absent, which is neither a folder"),
        ("hydra.searchpath=[pkg://absent.conf]", "nor an installed package"),
        ("hydra.searchpath=conf", "Give a list of folders"),
        ("+hydra.job.env_set.HF_TOKEN=swordfish", "HF_TOKEN is named as a credential"),
        ("hydra/launcher=joblib", "Add -m"),
        ("placement.train=a/b", "placement.train cannot be"),
        ("model.name=it's", "model.name cannot be"),
        ("model.path=s3://ann:swordfish@host/m.onnx", "model.path holds a URL with a credential"),
        ("data.loader={_target_: a.b, api_key: swordfish}", "data.loader.api_key is named as a credential"),
        ("data.loader={_target_: a.b, x: '${oc.env:DB_PASSWORD}'}", "DB_PASSWORD is named as a credential"),
        ("model.onnx", "not of the form key=value"),
    ],
)
def test_a_mistake_is_named_in_one_line(word, message):
    with pytest.raises(InputError, match=message) as refusal:
        settings_of(word)
    assert "\n" not in str(refusal.value)
    assert "swordfish" not in str(refusal.value)


def test_secrets_are_hidden_and_the_names_beside_them_are_not(monkeypatch):
    secrets = {"AWS_SECRET_ACCESS_KEY": "sesame-1", "PGPASSWORD": "sesame-2", "HF_TOKEN": "sesame-3"}
    for name, value in (secrets | {"AWS_ACCESS_KEY_ID": "quantmill"}).items():
        monkeypatch.setenv(name, value)
    assert (
        redact(f"quantmill {' '.join(secrets.values())} http://a:b@c/d?token=e")
        == "quantmill *** *** *** http://***@c/d?***"
    )


def test_a_deployments_overrides_change_its_config_and_leave_its_text_alone():
    deployed = settings_of(
        "output_dir=${HOME}", "train=lsq", "train.steps=9", "data.loader={_target_: a.b, pad_token: x}"
    )
    changed = settings_from(dataclasses.asdict(deployed), ["train=pact", "precision=w4a8"])
    assert changed == dataclasses.replace(deployed, precision="w4a8", train=changed.train)
    assert (changed.train.method, changed.train.steps) == ("pact", 9)


def test_a_flows_partial_config_is_read_as_a_file_is_also_inside_a_hydra_app(tmp_path):
    expected = settings_of("train=lsq", "train.steps=9", "output_dir=${HOME}")
    (tmp_path / "app.yaml").write_text("mine: 1")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert settings_from({"train": "lsq", "train.steps": 9, "output_dir": "${HOME}"}, []) == expected
        assert hydra.compose("app") == {"mine": 1}


def test_the_command_line_changes_a_saved_config():
    saved = save(settings_of("target=academic", "train=lsq", "train.steps=9", "calibration=mse", "seed=3"))
    settings = settings_of("target=onnxruntime", "train=pact", "seed=4", saved=saved)
    assert settings.target == settings_of().target, "nothing of the saved target may stay behind"
    assert (settings.train.method, settings.train.steps) == ("pact", 9)
    assert (settings.calibration.method, settings.seed) == ("mse", 4)


def test_an_experiments_choices_replace_those_of_a_saved_config():
    saved = save(settings_of("train.steps=9"))
    assert settings_of("+experiment=w4a4-lsq", saved=saved) == settings_of("+experiment=w4a4-lsq", "train.steps=9")


def test_a_target_file_of_ones_own_is_used_and_swept(tmp_path):
    (tmp_path / "my chip.yaml").write_text(yaml.safe_dump(choice("target", "academic") | {"name": "${chip}"}))
    assert settings_of("target=my chip.yaml", "precision=w3a3").target.name == "${chip}"
    assert [trial.settings.target.name for trial in trials_of("target=my chip.yaml,qnn")] == ["${chip}", "qnn"]


def test_a_config_file_may_be_partial(tmp_path):
    (tmp_path / "mine.yaml").write_text("\ufefftrain: {method: pact, clip_penalty: 1e-3}\n", encoding="utf-8")
    assert settings_of(saved=tmp_path / "mine.yaml") == settings_of("train=pact", "train.clip_penalty=0.001")


@pytest.mark.parametrize(
    "words",
    [
        ["model.path=m.onnx", "data.path=d.npy", "model.name=net"],
        ["target=onnxruntime-avx2", "train=none"],
        ["train.steps=5", "train=lsq", "target.weights.per_channel=false", "target=qnn"],
        ["target=chip.yaml", "precision=w3a3"],
        ["+experiment=w4a4-lsq", "train=pact", "precision=w3a3"],
        ["experiment=minilm", "data.path=mine.txt"],
        ["data.loader._target_=a.b", "data.loader.rate=1e-3"],
    ],
)
def test_a_config_file_is_read_as_the_command_line_would_be(words, tmp_path):
    (tmp_path / "chip.yaml").write_text("precisions: [wNaM]\nrules: [{ops: [Conv], ports: [weight]}]")
    (file := tmp_path / "mine.yaml").write_text("\n".join(word.replace("=", ": ") for word in words))
    assert settings_of(saved=file) == settings_of(*words)
    assert settings_of("target=academic", saved=file).target == settings_of("target=academic").target


def test_part_of_a_target_amends_the_default_target(tmp_path):
    (tmp_path / "mine.yaml").write_text("target: {edge_bits: 4}")
    assert settings_of(saved=tmp_path / "mine.yaml") == settings_of("target.edge_bits=4")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (yaml.safe_dump({"format_version": 2, "novelty": 1}), "Upgrade quantmill"),
        ("", "holds no settings"),
        ("seed: [", "cannot be read"),
        ("sead: 1", "Did you mean seed"),
        ("defaults: [train: lqs]", "train cannot be 'lqs'. Did you mean lsq"),
        ("defaults: lsq", "defaults must be a list"),
        ("hydra: {run: {dri: x}}", "Key 'dri' not in"),
        ("train: lqs", "Did you mean lsq"),
        ("model: m.onnx", "model is a section"),
        ("model.pth: m.onnx", "no setting model.pth. Did you mean path"),
        ("gate: {max_drop: 1}\nseed: 1\ngate: {}", "repeats the key gate at line 3, after line 1"),
        ("gate:\n  max_drop: 1\n  max_drop: 2", "repeats the key max_drop at line 3"),
        ("gate: {max_drop: 1}\ngate.max_drop: 2", "sets gate.max_drop twice"),
        ("target: twice.yaml", "twice.yaml repeats the key rules at line 2"),
        ("train: [lsq]", "train is a section"),
        ("train: {stesp: 1}", "Did you mean steps"),
    ],
)
def test_a_bad_config_file_is_explained(text, message, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    (tmp_path / "twice.yaml").write_text("rules: []\nrules: []")
    with pytest.raises(InputError, match=message):
        settings_of(saved=tmp_path / "bad.yaml")


def test_a_sweep_names_its_trials_by_what_varies_and_leaves_no_litter(tmp_path):
    trials = trials_of("seed=range(2)", "target=academic", "train=none,lsq")
    names = ["seed-0_train-none", "seed-0_train-lsq", "seed-1_train-none", "seed-1_train-lsq"]
    assert [trial.settings.output_dir for trial in trials] == [str(tmp_path / "out" / name) for name in names]
    assert [f"seed-{t.settings.seed}_train-{t.settings.train.method}" for t in trials] == names
    assert not list(tmp_path.iterdir())


def test_trials_never_share_a_folder(tmp_path):
    trials = trials_of("model.path=a/m.onnx,../b c/m.onnx")
    assert [trial.name for trial in trials] == ["1_model.path-m.onnx", "2_model.path-m.onnx"]
    assert trials[1].settings.model.path == str(tmp_path / "../b c/m.onnx")


def test_help_lists_every_setting_and_choice():
    text = help_text()
    sections = {name.rpartition(".")[0] for name in setting_names()}
    leaves = [name for name in setting_names() if name not in sections and not name.startswith(("target.", "format_"))]
    assert [name for name in leaves if f"{name.removesuffix('.method')}=" not in text] == []
    assert f"train={'|'.join(choice_names('train'))}" in text


@pytest.mark.parametrize(
    ("words", "code", "expected"),
    [
        (["--help"], 0, "quantmill model.path=m.onnx data.path=calib/"),
        (["inspct", "m.onnx"], 2, "Did you mean inspect?"),
        (["inspect", "m.onnx", "target=acadmic"], 2, "Did you mean academic?"),
        (["ui", "--port", "x"], 2, "--port"),
        (["--multirn"], 2, "Did you mean --multirun?"),
        (["--config-name", "nightly"], 2, "Add --config-dir"),
        (["--cfg", "job", "train=lsq"], 0, "method: lsq"),
        (["+train.typo=4"], 2, "no setting train.typo"),
        (["model.path=m.onnx"], 2, "Add data.path"),
        (["data.path=calib"], 2, "Add model.path"),
        (["seed=0,1", "-m", "precision=w8a8,w4a4"], 2, "precision=w4a4 does not run"),
        (["-m", "hydra/sweeper=optuna", "seed=0,1"], 2, "Add --objective"),
        (["deploy", "nightly", "--interval", "60"], 2, "PREFECT_API_URL"),
        (["target.runtime=qnnn"], 2, "Did you mean qnn?"),
        (["train=none,lsqq", "-m"], 2, "Did you mean lsq?"),
    ],
)
def test_help_and_mistakes_import_nothing_slow_and_write_nothing(words, code, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTMILL_HOME", str(tmp_path / "home"))
    command = [sys.executable, "-X", "importtime", "-m", "quantmill", *words]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    imports = [line for line in done.stderr.splitlines() if line.startswith("import time:")]
    errors = [line for line in done.stderr.splitlines() if line not in imports]
    modules = {line.rpartition("|")[2].strip() for line in imports}
    assert "hydra" in modules
    assert not modules & {"torch", "prefect", "mlflow", "onnx"}
    assert (done.returncode, len(errors)) == (code, code // 2)
    assert expected in (errors[0] if code else done.stdout)
    assert not list(tmp_path.iterdir())
