"""What users of Hydra expect: their own config folders, Hydra's flags, and tab completion. Nothing is quantized."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from quantmill.errors import InputError
from quantmill.flows.cli import main
from quantmill.flows.config.composition import composing
from quantmill.flows.config.session import Sources
from quantmill.flows.sweep.plan import plan_trials
from quantmill.settings.saved_config import as_yaml

GLOBAL = "# @package _global_\n"
FILES = {
    "experiment/tuned.yaml": GLOBAL + "defaults: [override /train: long]\nprecision: w4a8",
    "experiment/more.yaml": GLOBAL + "defaults: [w4a4-lsq, _self_]\nseed: 5",
    "experiment/w4.yaml": GLOBAL + "precision: w8",  # Also a packaged name.
    "experiment/bare.yaml": "precision: w8",
    "experiment/typo.yaml": GLOBAL + "train: {stesp: 3}",
    "experiment/grid.yaml": GLOBAL
    + "hydra: {mode: MULTIRUN, sweeper: {params: {seed: 'range(2)', train: 'none,long'}}}",
    "train/long.yaml": "method: lsq\nsteps: 777",
    "target/chip.yaml": "precisions: [wNaM]\nrules: [{ops: [Conv], ports: [weight]}]",
    "model/net.yaml": "path: net.onnx\nname: net",
    "hydra/launcher/pair.yaml": "defaults: [joblib]\nn_jobs: 2",
    "nightly.yaml": "defaults: [config, train: long, model: net, _self_]\ntrain: {drop: 0.25}\nhydra.run.dir: runs/x",
}


@pytest.fixture(autouse=True)
def _with_a_config_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        write(f"my conf/{name}", text)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def settings_of(*words, config=None, name=None, folders=("my conf",)):
    with composing(words, Sources(config and Path(config), folders, name)) as job:
        return job.settings()


def trials_of(*words, multirun=True):
    with composing(words, Sources(folders=["my conf"]), multirun) as job:
        return plan_trials(job.overrides)


@pytest.fixture
def printed(capsys):
    def printed(*words, code=0):
        assert main(words) == code
        output = capsys.readouterr()
        return output.err if code else output.out

    return printed


def test_own_experiments_and_choices_join_the_packaged_ones(tmp_path):
    assert settings_of("+experiment=tuned") == settings_of("precision=w4a8", "train=lsq", "train.steps=777")
    assert settings_of("experiment=more") == settings_of("+experiment=w4a4-lsq", "seed=5")
    settings = settings_of("target=chip", "precision=w3a3", "+model=net")
    assert (settings.target.name, settings.model.path) == ("chip", str(tmp_path / "net.onnx"))


@pytest.mark.parametrize("way", ["--config-dir", "hydra.searchpath", "pkg://", "a file"])
def test_the_users_file_wins_over_a_packaged_one_of_the_same_name(way, tmp_path, monkeypatch):
    write("team_conf/experiment/w4.yaml", FILES["experiment/w4.yaml"])
    write("mine.yaml", "experiment: w4\nhydra: {searchpath: [team_conf]}")
    monkeypatch.syspath_prepend(tmp_path)
    settings = {
        "--config-dir": lambda: settings_of("+experiment=w4"),
        "hydra.searchpath": lambda: settings_of("+experiment=w4", "hydra.searchpath=[file://team_conf]", folders=()),
        "pkg://": lambda: settings_of("+experiment=w4", "hydra.searchpath=[pkg://team_conf]", folders=()),
        "a file": lambda: settings_of(config="mine.yaml", folders=()),
    }[way]()
    assert (settings.precision, settings_of("+experiment=w4", folders=()).precision) == ("w8", "w4")


def test_a_named_config_extends_the_packaged_one_and_yields_to_the_command_line(tmp_path):
    settings = settings_of(name="nightly")
    assert (settings.train.steps, settings.train.drop, settings.model.name) == (777, 0.25, "net")
    assert settings.output_dir == str(tmp_path / "runs/x")
    changed = settings_of("train=pact", "output_dir=here", name="nightly")
    assert (changed.train.method, changed.train.drop) == ("pact", 0.25)
    assert changed.output_dir == str(tmp_path / "here")


def test_a_folders_config_yaml_is_used_and_may_be_a_saved_one():
    saved = settings_of("target=academic", "train=pact", "train.steps=9")
    write("out/config.yaml", as_yaml(saved))
    assert settings_of(folders=["out"]) == saved
    for choice in ("train=long", "+experiment=tuned"):
        train = settings_of(choice, config="out/config.yaml").train
        assert (train.method, train.steps) == ("lsq", 777), "the saved steps must not hide those of the choice"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["+experiment=tunde"], "Did you mean tuned"),
        (["+experiment=bare"], "must start with the line `# @package _global_`"),
        (["+experiment=typo"], "no setting train.stesp. Did you mean steps"),
        (["+model=nett"], "Did you mean net"),
        (["model=net"], "use \\+model=net"),
        (["output_dir=a", "hydra.run.dir=b"], "Give one of them"),
        (["hydra/launcher=jobilb"], "Did you mean joblib"),
        (["hydra/launcher=basic,joblib"], "cannot be swept"),
        (["hydra.launcher.n_jobs=2"], "needs hydra/launcher=joblib"),
        (["hydra/launcher=pair", "+hydra.launcher.n_job=2"], "Did you mean n_jobs"),
        (["hydra.sweeper.n_trials=2"], "needs hydra/sweeper=optuna"),
        (["hydra/sweeper/sampler=random"], "needs hydra/sweeper=optuna"),
        (["hydra/sweeper=optuna", "+hydra.sweeper.sampler.sed=1"], "Did you mean seed"),
        (["hydra/sweeper=optuna", "hydra.sweeper.storage=postgresql://a:swordfish@b/c"], "URL with a credential"),
        (["seed=interval(0,9)"], "search them with hydra/sweeper=optuna"),
        (["seed=range(0)"], "gives no value"),
    ],
)
def test_a_mistake_is_named_in_one_line(words, message):
    with pytest.raises(InputError, match=message) as refusal:
        trials_of(*words)
    assert not re.search("\n|swordfish", str(refusal.value))


def test_hydras_folders_are_where_the_results_go(tmp_path):
    dated = settings_of("output_dir=my out", "hydra.run.dir=${output_dir}/${now:%Y}/${precision} (${hydra.job.name})")
    assert re.fullmatch(r"my out/\d{4}/w8a8 \(quantmill\)", os.path.relpath(dated.output_dir))
    trials = trials_of("seed=3,4", "hydra.sweep.dir=s/${now:%f}", "hydra.sweep.subdir=${hydra.job.override_dirname}")
    assert [trial.settings.output_dir for trial in trials] == [f"{trials[0].root}/seed={seed}" for seed in (3, 4)]
    assert trials[0].root.parent == tmp_path / "s"
    assert [trial.name for trial in trials_of("seed=3,4", "hydra.sweep.subdir=same")] == ["1_same", "2_same"]


def test_an_experiment_may_hold_a_whole_sweep_and_glob_lists_a_group():
    trials = trials_of("+experiment=grid", "seed=7,8", multirun=None)
    assert [trial.name for trial in trials] == [f"seed-{s}_train-{t}" for s in (7, 8) for t in ("none", "long")]
    assert [trial.name for trial in trials_of("train=glob(l*)")] == ["train-long", "train-lsq"]


def test_cfg_job_prints_a_config_that_gives_the_same_run(printed):
    words = "-cd", "my conf", "-cn", "nightly", "data.path=${odd}", "seed=${train.steps}"
    for resolve, seed in (((), "${train.steps}"), (("--resolve",), 777)):
        write("shown.yaml", text := printed("--cfg", "job", *resolve, *words))
        assert yaml.safe_load(text)["seed"] == seed
        assert settings_of(config="shown.yaml") == settings_of(*words[4:], name="nightly")
    assert printed("-c", "job", "-p", "train.steps", *words) == "777\n"
    assert "Did you mean train" in printed("-c", "job", "-p", "trian", code=2)
    assert "no setting train.stesp" in printed("-c", "job", "-cd", "my conf", "+experiment=typo", code=2)


def test_cfg_hydra_shows_a_sweepers_keys_and_no_password(printed, monkeypatch):
    monkeypatch.setenv("STUDIES", "postgresql://ann:swordfish@host/db")
    shown = printed("--cfg", "hydra", "--resolve", "hydra/sweeper=optuna", "hydra.sweeper.storage=${oc.env:STUDIES}")
    sweeper = yaml.safe_load(shown)["hydra"]["sweeper"]
    assert (sweeper["n_trials"], sweeper["storage"]) == (20, "postgresql://***@host/db")


def test_info_and_hydra_help_describe_this_app(printed, tmp_path):
    info = printed("--info", "-cd", "my conf", "+experiment=tuned")
    assert info.index(str(tmp_path / "my conf")) < info.index("pkg://quantmill.conf")
    assert all(text in info for text in ("JoblibLauncher", "train: long", "steps: 777"))
    assert "steps: 777" not in printed("--info", "defaults-tree")
    help_text = printed("--hydra-help")
    assert all(text in help_text for text in ("--config-dir,-cd", "--objective", "hydra/sweeper: basic, optuna"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("comp", "compare"),
        ("--config-d", "--config-dir"),
        ("tra", "train. train="),
        ("inspect m.onnx train.ste", "train.steps="),
        ("-m --objective score calibration=minm", "calibration=minmax"),
        ("-cd conf +experiment=mi", "+experiment=mine +experiment=minilm"),
        ("-cd conf -cn ni", "nightly"),
        ("hydra/sweeper=op", "hydra/sweeper=optuna"),
        ("hydra/sweeper=optuna hydra.sweeper.st", "hydra.sweeper.storage= hydra.sweeper.study_name="),
        ("data.path=conf/", "data.path=conf/experiment/ data.path=conf/nightly.yaml"),
        ("-cd absent tra", ""),
    ],
)
def test_tab_completion(line, expected, printed, monkeypatch):
    for name in ("experiment/mine.yaml", "nightly.yaml", "$(touch x)"):
        write(f"conf/{name}", "")
    monkeypatch.setenv("COMP_LINE", f"quantmill {line}")
    assert printed("-sc", "query=bash").split() == expected.split()


@pytest.mark.slow
def test_bash_completes_through_the_installed_script(tmp_path):
    write("bin/quantmill", f"#!{sys.executable}\nfrom quantmill.flows.cli import main\nraise SystemExit(main())")
    Path("bin/quantmill").chmod(0o755)
    script = """eval "$(quantmill -sc install=bash)"; complete -p quantmill >/dev/null || exit 1
        COMP_LINE='quantmill train=l' COMP_POINT=17 COMP_CWORD=1; hydra_bash_completion; echo "${COMPREPLY[@]}" """
    env = os.environ | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=env, text=True) == "train=lsq\n"
