"""PostgreSQL, Valkey, an S3 store, an MLflow server and Ray nodes, all on loopback."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import boto3
import requests
import yaml

from gpan.distributed.local import ray_environment
from tests.commands import BIN, ROOT, background, free_port, head_command, listens, until

BUCKET = "your-bucket"
MANIFESTS = ROOT / "cluster" / "kubernetes"
# `ray start --address` will not join a cluster while it is kept to loopback.
NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
node = Node(RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", num_cpus=1, **ports), head=False)
print("joined", flush=True)
signal.pause()
"""


def program(name):
    folders = [os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    path = shutil.which(name, path=os.pathsep.join(folders))
    assert path, f"the fault suite needs {name} on PATH; see docs/operations.md"
    return path


@contextmanager
def postgres(folder, password):
    port, data = free_port(), folder / "postgres"
    not_root = ["unshare", "--user", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []
    (folder / "password").write_text(password)
    create = [
        program("initdb"),
        data,
        "--username=mlflow",
        f"--pwfile={folder / 'password'}",
        "--auth=scram-sha-256",
    ]
    subprocess.run([*not_root, *create], check=True, capture_output=True)
    serve = [program("postgres"), "-D", data, "-p", port, "-h", "127.0.0.1", "-k", ""]
    with background([*not_root, *serve], folder / "postgres.log"):
        make = [program("createdb"), "-h", "127.0.0.1", "-p", str(port), "-U", "mlflow", "mlflow"]
        until(lambda: subprocess.run(make, capture_output=True).returncode == 0)
        yield port


@contextmanager
def valkey(folder, port, password):
    """With the arguments of the Kubernetes manifest. Yields its process, which has the `url`."""
    stateful_set = next(yaml.safe_load_all((MANIFESTS / "events.yaml").read_text()))
    (container,) = stateful_set["spec"]["template"]["spec"]["containers"]
    here = {"/data": folder, "$(EVENTS_PASSWORD)": password}
    arguments = [here.get(argument, argument) for argument in container["args"]]
    command = [program("valkey-server"), *arguments, "--bind", "127.0.0.1", "--port", port]
    with background(command, log := folder / f"valkey-{secrets.token_hex(4)}.log") as server:
        until(lambda: "Ready to accept" in log.read_text() or server.poll() is not None)
        assert server.poll() is None, log.read_text()
        server.url = f"redis://:{password}@127.0.0.1:{port}/0"
        yield server


@contextmanager
def object_store(folder, port, key):
    user = {"name": "gpan", "credentials": [{"accessKey": "gpan", "secretKey": key}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    (folder / "s3").mkdir()
    ports = [
        f"-{part}.port{kind}={free_port()}"
        for part in ("master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    s3 = [
        "-s3",
        f"-s3.port={port}",
        f"-s3.port.grpc={free_port()}",
        "-s3.port.iceberg=0",
        "-s3.config=s3.json",
    ]
    small = ["-volume.max=100", "-master.volumeSizeLimitMB=64"]
    with background(
        [program("weed"), "server", "-dir=s3", "-ip=127.0.0.1", *ports, *s3, *small],
        folder / "s3.log",
        cwd=folder,
    ):
        until(lambda: listens(port))
        boto3.client("s3").create_bucket(Bucket=BUCKET)
        yield


@contextmanager
def mlflow_server(folder, port, database_port):
    """With the arguments and the settings of the Kubernetes manifest, but for addresses."""

    def here(text):
        return text.replace("postgres:5432", f"127.0.0.1:{database_port}").replace("0.0.0.0", "127.0.0.1")

    deployment = next(yaml.safe_load_all((MANIFESTS / "mlflow.yaml").read_text()))
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    (folder / "auth.ini").write_text(here((MANIFESTS / "auth.ini").read_text()))
    environment = os.environ | {
        entry["name"]: entry["value"] for entry in container["env"] if "value" in entry
    }
    environment |= {
        "MLFLOW_AUTH_CONFIG_PATH": str(folder / "auth.ini"),
        "MLFLOW_AUTH_ADMIN_PASSWORD": os.environ["MLFLOW_TRACKING_PASSWORD"],
        "MLFLOW_FLASK_SERVER_SECRET_KEY": secrets.token_hex(),
    }
    del environment["MLFLOW_TRACKING_URI"]
    command = [BIN / "mlflow", "server", *map(here, container["args"]), f"--port={port}", "--workers=1"]
    with background(command, folder / "mlflow.log", env=environment, cwd=folder) as server:
        until(lambda: listens(port) or server.poll() is not None)
        assert requests.get(f"http://127.0.0.1:{port}/health", timeout=120).ok
        yield


@contextmanager
def ray_head(folder, *flags, port=None):
    """Yields the addresses of the cluster and of its job server."""
    port, dashboard = port or free_port(), free_port()
    log = folder / f"head-{port}.log"
    with background([*head_command(port, dashboard), *flags], log, cwd=ROOT):
        until(lambda: "Ray runtime started" in log.read_text())
        yield f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard}"


@contextmanager
def ray_node(folder, address):
    """A node of one CPU that sees an empty disk in place of `folder`, where the head keeps everything."""
    log = folder / f"node-{secrets.token_hex(4)}.log"
    hide = f'mount -t tmpfs tmpfs {folder} && mkdir -p "$HOME" "$TMPDIR" && exec "$@"'
    command = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        hide,
        "sh",
        BIN / "python",
        "-c",
        NODE,
        address,
    ]
    with background(command, log, env=os.environ | ray_environment()) as node:
        until(lambda: "joined" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        yield node
