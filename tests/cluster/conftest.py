"""A two-node Ray cluster and an S3 server, both on the loopback address."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import fsspec
import psutil
import pytest

from reelvec.pipeline.cluster import prepare_environment
from support.programs import program


def listens_beyond_loopback(pid):
    found = []
    for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
        with suppress(psutil.Error):
            for connection in process.net_connections():
                if connection.status == "LISTEN" and "127.0.0.1" not in connection.laddr.ip:
                    found.append((process.name(), connection.laddr))
    return found


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """Its address and keys are in the environment, for Ray's workers to inherit."""
    weed = program("weed")
    folder = tmp_path_factory.mktemp("s3")
    keys = {"accessKey": "test", "secretKey": "test"}
    user = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "List", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    with ExitStack() as stack:
        free = (stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names)
        ports = {name: port.getsockname()[1] for name, port in zip(names, free, strict=True)}
    command = [weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=16", "-s3.port.iceberg=0"]
    command += [f"-s3.config={folder}/s3.json", *(f"-{name}={n}" for name, n in ports.items())]
    environment = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
    environment |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
    environment |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}"}
    with (
        pytest.MonkeyPatch.context() as patch,
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            for name, value in environment.items():
                patch.setenv(name, value)
            for _ in range(600):
                assert server.poll() is None, (folder / "log").read_text()
                with suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
                    break
                time.sleep(0.1)
            assert listens_beyond_loopback(server.pid) == []
            (system := fsspec.filesystem("s3", use_listings_cache=False)).mkdir("clips")
            system.pipe("clips/first", bytes(4096))  # a new server stalls on its first write
            yield system
        finally:
            server.kill()


@pytest.fixture
def cluster(tiny):
    """Name it after `s3`, whose environment it then has."""
    prepare_environment(loopback=True)
    from ray.cluster_utils import Cluster

    from reelvec.pipeline._ray import without_dashboard

    node = {"num_cpus": 1, "object_store_memory": 100 << 20, "include_dashboard": False}
    with without_dashboard():
        nodes = Cluster(initialize_head=True, head_node_args=node)
    try:
        nodes.add_node(**node)
        assert listens_beyond_loopback(psutil.Process().pid) == []
        assert "dashboard" not in nodes.head_node.all_processes
        yield nodes
    finally:
        nodes.shutdown()
