import json
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import ray
import typer.main
import yaml
from ray.scripts.scripts import start as ray_start

import gpan
from gpan.cli.commands import app
from gpan.serving.server.run import GRACEFUL_SECONDS
from gpan.serving.server.settings import TOKEN_VARIABLE
from gpan.stream import PASSWORD_VARIABLE
from gpan.workflows.tune.options import SearchOptions
from tests.commands import ROOT

FOLDER = ROOT / "cluster"
KUBERNETES = "1.34"
OBJECTS = [
    found
    for name in yaml.safe_load((FOLDER / "kubernetes/kustomization.yaml").read_text())["resources"]
    for found in yaml.safe_load_all((FOLDER / "kubernetes" / name).read_text())
]
RAY_JOB = yaml.safe_load((FOLDER / "kubernetes/rayjob.yaml").read_text())["spec"]
RAY_CLUSTER = RAY_JOB["rayClusterSpec"]
RAY_PODS = [group["template"] for group in (RAY_CLUSTER["headGroupSpec"], *RAY_CLUSTER["workerGroupSpecs"])]


def of_kind(kind):
    return [found["spec"] for found in OBJECTS if found["kind"] == kind]


def test_kubernetes_objects_and_ray_pods_match_their_schemas():
    pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **pod} for pod in RAY_PODS]
    for found in (*OBJECTS, *pods):
        kubernetes_validate.validate(found, KUBERNETES, strict=True)
    pods[0]["spec"] = {**pods[0]["spec"], "misspelt": 1}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(pods[0], KUBERNETES, strict=True)


def fields(required=(), **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*required],
        "additionalProperties": False,
    }


def test_the_ray_job_has_only_fields_of_kuberays_resource():
    """The part of ray.io/v1 that the file uses, written from KubeRay's API types and its checks."""
    text = {"type": "string"}
    flag = {"type": "boolean"}
    count = {"type": "integer", "minimum": 0}
    pod = {"properties": {"spec": {"properties": {"restartPolicy": {"const": "Never"}}}}}  # for autoscaler v2
    group = {"template": pod, "rayStartParams": {"type": "object", "additionalProperties": text}}
    worker = fields(
        ["groupName", "template", "minReplicas", "maxReplicas"],
        groupName=text,
        replicas=count,
        minReplicas=count,
        maxReplicas=count,
        **group,
    )
    cluster = fields(
        ["headGroupSpec", "rayVersion"],
        rayVersion=text,
        authOptions=fields(mode={"enum": ["disabled", "token"]}),
        enableInTreeAutoscaling=flag,
        autoscalerOptions=fields(version={"enum": ["v1", "v2"]}, idleTimeoutSeconds=count),
        headGroupSpec=fields(["template"], serviceType=text, **group),
        workerGroupSpecs={"type": "array", "items": worker},
    )
    job = fields(
        ["entrypoint", "rayClusterSpec"],
        entrypoint=text,
        shutdownAfterJobFinishes=flag,
        activeDeadlineSeconds=count | {"minimum": 1},
        backoffLimit=count,
        rayClusterSpec=cluster,
    )
    jsonschema.validate(RAY_JOB, job)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(RAY_JOB | {"backofLimit": 1}, job)


def test_gpu_workers_look_for_the_driver_where_gke_mounts_it():
    for group in RAY_CLUSTER["workerGroupSpecs"]:
        (container,) = group["template"]["spec"]["containers"]
        assert {"name": "LD_LIBRARY_PATH", "value": "/usr/local/nvidia/lib64"} in container["env"]


def test_the_servers_image_has_every_dependency_but_those_of_training():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = {re.match(r"[\w-]+", entry)[0] for entry in project["dependencies"]}
    installed = set(re.findall(r"(?m)^[\w-]+", (FOLDER / "server-requirements.txt").read_text()))
    brought_by_others = {"python-dateutil", "pyyaml"}
    assert "aiohttp" in installed
    assert needed - installed <= {"joblib", "matplotlib", "mlflow", "optuna", "ray"} | brought_by_others


def test_the_launcher_file_matches_rays_schema_and_its_commands_parse():
    config = yaml.safe_load((FOLDER / "aws.yaml").read_text())
    jsonschema.validate(
        config, json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text())
    )
    for key in ("head_start_ray_commands", "worker_start_ray_commands"):
        assert ray_start.make_context("start", shlex.split(config[key][-1])[2:]).params["disable_usage_stats"]
    assert config["docker"]["image"].partition("/")[0] in config["initialization_commands"][0]
    assert "--gpus all" in config["docker"]["worker_run_options"]
    assert all(node["node_config"]["BlockDeviceMappings"] for node in config["available_node_types"].values())
    assert (config["auth_mode"], config["provider"]["use_internal_ips"]) == ("token", True)


def test_the_ray_jobs_command_line_parses():
    _, script, *arguments = shlex.split(RAY_JOB["entrypoint"])
    assert (ROOT / script.removeprefix("/app/")).is_file()
    parsed = typer.main.get_command(app).commands["retrain"].make_context("retrain", arguments).params
    assert (parsed["gpus"], parsed["parallel"]) == (1, RAY_CLUSTER["workerGroupSpecs"][0]["maxReplicas"])
    assert SearchOptions(time_budget=parsed["time_budget"]).seconds() < RAY_JOB["activeDeadlineSeconds"]
    job_seconds = of_kind("CronJob")[0]["jobTemplate"]["spec"]["activeDeadlineSeconds"]
    assert job_seconds > (1 + RAY_JOB["backoffLimit"]) * RAY_JOB["activeDeadlineSeconds"]
    assert f"ray=={RAY_CLUSTER['rayVersion']}" in (ROOT / "constraints.txt").read_text()


def test_the_servers_command_line_parses_and_agrees_with_its_probes_and_limits():
    pod = of_kind("Deployment")[1]["template"]["spec"]
    (container,) = pod["containers"]
    parsed = (
        typer.main.get_command(app).commands["serve"].make_context("serve", list(container["args"])).params
    )
    probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
    assert probes == [{"path": "/health", "port": parsed["port"]}] * 3
    assert parsed["workers"] == int(container["resources"]["requests"]["cpu"])
    assert {TOKEN_VARIABLE, PASSWORD_VARIABLE} <= {entry["name"] for entry in container["env"]}
    assert "@" not in parsed["events"]
    pause = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] > pause + GRACEFUL_SECONDS


def test_numba_can_write_its_cache_in_the_servers_read_only_pod():
    (container,) = of_kind("Deployment")[1]["template"]["spec"]["containers"]
    cache = Path(re.search(r"NUMBA_CACHE_DIR=(\S+)", (FOLDER / "server.Dockerfile").read_text())[1])
    assert any(cache.is_relative_to(mount["mountPath"]) for mount in container["volumeMounts"])


def test_every_image_is_tagged_with_this_release():
    files = [path.read_text() for path in FOLDER.rglob("*") if path.is_file()]
    assert set(re.findall(r"/gpan(?:-server)?:([\d.]+)", "".join(files))) == {gpan.__version__}


def test_the_mlflow_servers_command_line_parses():
    from mlflow.cli import server

    (container,) = of_kind("Deployment")[0]["template"]["spec"]["containers"]
    assert server.make_context("server", list(container["args"])).params["app_name"] == "basic-auth"


@pytest.mark.parametrize(("ended", "status"), [("SUCCEEDED", 0), ("FAILED", 1)])
def test_the_schedule_never_overlaps_and_ends_as_its_ray_job_does(ended, status):
    (cron,) = of_kind("CronJob")
    assert cron["concurrencyPolicy"] == "Forbid"
    *shell, script = cron["jobTemplate"]["spec"]["template"]["spec"]["containers"][0]["command"]
    answer = f'case "$*" in *Deployment*) echo Complete;; *) echo {ended};; esac'
    stand_ins = f"sleep() {{ :; }}; kubectl() {{ {answer}; }}"
    assert subprocess.run([*shell, f"{stand_ins}\n{script}"], timeout=10).returncode == status


def test_nothing_is_exposed_and_no_secret_is_written_down():
    assert {service.get("type", "ClusterIP") for service in of_kind("Service")} == {"ClusterIP"}
    assert (RAY_CLUSTER["authOptions"]["mode"], RAY_CLUSTER["headGroupSpec"]["serviceType"]) == (
        "token",
        "ClusterIP",
    )
    pods = [spec["template"] for spec in of_kind("Deployment") + of_kind("StatefulSet")] + RAY_PODS
    variables = [entry for pod in pods for box in pod["spec"]["containers"] for entry in box.get("env", ())]
    secrets = [entry for entry in variables if re.search("PASSWORD|SECRET|TOKEN", entry["name"])]
    assert secrets
    assert all("secretKeyRef" in entry.get("valueFrom", {}) for entry in secrets)


@pytest.mark.parametrize("image", ["Dockerfile", "server.Dockerfile"])
def test_the_image_copies_files_that_exist_and_are_not_ignored(image):
    lines = (FOLDER / image).read_text().splitlines()
    copied = [name for line in lines if line.startswith("COPY") for name in line.split()[1:-1]]
    let_in = (ROOT / ".dockerignore").read_text().split()
    assert copied
    assert all((ROOT / name).exists() and f"!{name}" in let_in for name in copied)
