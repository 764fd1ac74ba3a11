"""The worker's manifest, and the Job that prefect-kubernetes makes of the template, against Kubernetes' schemas."""

import asyncio
import json
from pathlib import Path
from uuid import uuid4

import kubernetes_validate
import pytest
import yaml

FOLDER = Path(__file__).parents[2] / "docker" / "kubernetes"
MANIFESTS = {item["kind"]: item for item in yaml.safe_load_all((FOLDER / "worker.yaml").read_text())}
KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
TEMPLATE = json.loads((FOLDER / "job-template.json").read_text())
POD = MANIFESTS["Deployment"]["spec"]["template"]["spec"]
VERSIONS = ["1.30", "1.37"]


def rendered(**variables):
    from prefect.client.schemas.actions import WorkPoolCreate
    from prefect.client.schemas.objects import FlowRun
    from prefect_kubernetes.worker import KubernetesWorkerJobConfiguration

    WorkPoolCreate(name="gpu", type="kubernetes", base_job_template=TEMPLATE)
    # The client is only for references to blocks and variables, and the template has none.
    job = asyncio.run(KubernetesWorkerJobConfiguration.from_template_and_values(TEMPLATE, variables, client=object()))
    job.prepare_for_flow_run(FlowRun(flow_id=uuid4(), name="brave-otter"))
    # Prefect insists on these two in the pod, where Kubernetes has no such fields and drops them.
    for field in ("parallelism", "completions"):
        del job.job_manifest["spec"]["template"]["spec"][field]
    return job.job_manifest


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("kind", MANIFESTS)
def test_the_manifest_fits_the_schema_and_a_misspelt_field_does_not(kind, version):
    assert kubernetes_validate.validate(MANIFESTS[kind], version, strict=True) == version
    with pytest.raises(kubernetes_validate.ValidationError, match="lables"):
        kubernetes_validate.validate(MANIFESTS[kind] | {"metadata": {"lables": {}}}, version, strict=True)


def test_the_names_that_join_the_files_agree():
    binding, [worker] = MANIFESTS["RoleBinding"], POD["containers"]
    account = MANIFESTS["ServiceAccount"]["metadata"]["name"]
    assert POD["serviceAccountName"] == binding["subjects"][0]["name"] == account
    assert binding["roleRef"]["name"] == MANIFESTS["Role"]["metadata"]["name"]
    assert TEMPLATE["variables"]["properties"]["namespace"]["default"] == KUSTOMIZATION["namespace"]

    [config_map] = KUSTOMIZATION["configMapGenerator"]
    [volume] = [item["name"] for item in POD["volumes"] if item.get("configMap") == {"name": config_map["name"]}]
    [folder] = [item["mountPath"] for item in worker["volumeMounts"] if item["name"] == volume]
    assert worker["args"][-2:] == ["--base-job-template", f"{folder}/{config_map['files'][0]}"]


def test_the_worker_watches_one_namespace_and_keeps_the_login_in_the_secret(monkeypatch):
    from prefect_kubernetes.settings import KubernetesSettings

    [worker] = POD["containers"]
    for variable in worker["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "its-namespace"))
    settings, secret = KubernetesSettings(), worker["envFrom"][0]["secretRef"]["name"]
    assert settings.observer.namespaces == {"its-namespace"}
    assert settings.worker.api_auth_string_secret_name == settings.worker.api_key_secret_name == secret
    assert settings.worker.api_auth_string_secret_key == "PREFECT_API_AUTH_STRING"
    assert settings.worker.api_key_secret_key == "PREFECT_API_KEY"


@pytest.mark.parametrize("version", VERSIONS)
def test_a_job_asks_for_a_gpu_and_gives_prefects_command_to_the_entry_point(version):
    job = rendered()
    assert kubernetes_validate.validate(job, version, strict=True) == version
    [container] = job["spec"]["template"]["spec"]["containers"]
    assert (container["image"], container["resources"]["limits"]) == ("quantmill:cuda", {"nvidia.com/gpu": 1})
    assert (container["args"], "command" in container) == (["prefect", "flow-run", "execute"], False)
    assert "PREFECT__FLOW_RUN_ID" in [variable["name"] for variable in container["env"]]
    assert container["envFrom"] == POD["containers"][0]["envFrom"]


def test_every_job_variable_reaches_the_job():
    variables = dict(image="own:1", namespace="team", gpus=4, cpu_request="8", memory_request="64Gi")
    variables |= dict(node_selector={"card": "large"}, env={"OMP_NUM_THREADS": "8"})
    assert variables.keys() == TEMPLATE["variables"]["properties"].keys()
    job = rendered(**variables)
    kubernetes_validate.validate(job, VERSIONS[-1], strict=True)
    pod = job["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert (job["metadata"]["namespace"], pod["nodeSelector"]) == ("team", {"card": "large"})
    assert container["image"] == "own:1"
    assert container["resources"] == {"requests": {"cpu": "8", "memory": "64Gi"}, "limits": {"nvidia.com/gpu": 4}}
    assert {"name": "OMP_NUM_THREADS", "value": "8"} in container["env"]
