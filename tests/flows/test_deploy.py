"""`quantmill deploy` against a real Prefect server: what it sets, and what it leaves to the operator."""

import uuid

import pytest

from quantmill.settings.keywords import settings_from_keywords
from quantmill.settings.saved_config import as_yaml

pytestmark = pytest.mark.slow

TEMPLATE = {
    "job_configuration": {name: f"{{{{ {name} }}}}" for name in ("image", "env", "gpus")},
    "variables": {"properties": {"image": {"type": "string"}, "env": {"type": "object"}, "gpus": {"type": "integer"}}},
}


@pytest.fixture(scope="module")
def api(prefect_api):
    prefect_api.post("/work_pools/", json={"name": "boxes", "type": "docker", "base_job_template": TEMPLATE})
    prefect_api.post("/work_pools/", json={"name": "bare", "type": "process"})
    return prefect_api


@pytest.fixture
def deploy(api, command, tiny, tmp_path):
    name = uuid.uuid4().hex

    def deploy(*words, code=0):
        done = command.call("deploy", name, *tiny, *words, cwd=tmp_path, code=code)
        return api.get(f"/deployments/name/quantmill/{name}").json() | {"said": done.stdout + done.stderr}

    return deploy


def schedules(deployment):
    return {item["schedule"]["cron"]: item["active"] for item in deployment["schedules"]}


def test_the_flags_reach_the_deployment_and_a_second_deploy_adds_to_them(deploy):
    flags = "--image", "ours:1", "--job-variable", "gpus=2", "--job-variable", "env.A=1", "--tag", "a"
    first = deploy("--pool", "boxes", *flags, "--concurrency-limit", 3)
    assert first["job_variables"] == {"image": "ours:1", "gpus": 2, "env": {"A": "1"}}
    second = deploy("--image", "ours:2", "--job-variable", "env.B=x=y", "--tag", "b", "--cron", "0 3 29 2 *", "seed=7")
    assert second["job_variables"] == {"image": "ours:2", "gpus": 2, "env": {"A": "1", "B": "x=y"}}
    assert (second["tags"], second["global_concurrency_limit"]["limit"]) == (["a", "b"], 3)
    assert (second["work_pool_name"], second["parameters"]["config"]["seed"]) == ("boxes", 7)


def test_what_an_operator_set_is_kept(deploy, api):
    first = deploy("--pool", "boxes", "--cron", "0 3 29 2 *")
    assert first["global_concurrency_limit"]["limit"] == 1
    path = f"/deployments/{first['id']}"
    set_by_hand = {"description": "Ours.", "paused": True, "work_pool_name": "boxes", "work_queue_name": "urgent"}
    parameters = first["parameters"] | {"overrides": ["seed=3"]}
    api.patch(path, json=set_by_hand | {"parameters": parameters, "concurrency_limit": None}).raise_for_status()
    api.patch(f"{path}/schedules/{first['schedules'][0]['id']}", json={"active": False}).raise_for_status()
    api.post(f"{path}/schedules", json=[{"schedule": {"cron": "0 9 29 2 *"}}]).raise_for_status()
    second = deploy("--cron", "0 4 29 2 *")
    assert second.items() > (set_by_hand | {"parameters": parameters, "global_concurrency_limit": None}).items()
    assert schedules(second) == {"0 4 29 2 *": False, "0 9 29 2 *": True}
    assert "seed=3" in second["said"] and "paused" in second["said"]
    assert schedules(deploy()) == {"0 9 29 2 *": True}


def test_the_schedule_of_a_released_deployment_is_replaced_and_not_doubled(deploy, api):
    released = {"version": None, "schedules": [{"schedule": {"cron": "0 3 29 2 *"}}]}
    api.patch(f"/deployments/{deploy('--pool', 'boxes')['id']}", json=released).raise_for_status()
    again = deploy("--cron", "0 4 29 2 *")
    assert (schedules(again), again["global_concurrency_limit"]["limit"]) == ({"0 4 29 2 *": True}, 1)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--pool", "bare", "--image", "ours:1"], "runs containers"),
        (["--job-variable", "gpu=1"], "Did you mean gpus"),
        (["--job-variable", "gpus"], "KEY=VALUE"),
        (["--job-variable", "gpus=many"], "'many' is not valid"),
        (["--concurrency-limit", "0"], "above 0"),
    ],
)
def test_a_bad_flag_changes_nothing(deploy, words, cause):
    before, after = deploy("--pool", "boxes", "--cron", "0 3 29 2 *"), deploy(*words, "seed=7", code=2)
    [message] = after["said"].splitlines()
    assert cause in message
    assert after | {"said": ""} == before | {"said": ""}


@pytest.mark.parametrize(
    ("words", "stored"), [([], "models:/net@live"), (["model.path=models:/net/3"], "models:/net/3")]
)
def test_a_saved_config_is_deployed_with_its_alias_unless_the_version_is_typed(api, command, words, stored, tmp_path):
    pin = {"given": "models:/net@live", "resolved": "models:/net/3"}
    settings = settings_from_keywords({"model": {"path": "models:/net/3", "pin": pin}, "data__path": "data.npz"})
    (tmp_path / "config.yaml").write_text(as_yaml(settings))
    command.call("deploy", "pinned", "--pool", "boxes", "--config", "config.yaml", *words, cwd=tmp_path)
    assert api.get("/deployments/name/quantmill/pinned").json()["parameters"]["config"]["model"]["path"] == stored
