"""An S3-compatible server on loopback, and a proxy that delays or fails its requests.

The server is SeaweedFS if `weed` is on the PATH, and otherwise moto's.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions

HOST = "127.0.0.1"
ACCESS_KEY = "dummy-access-key-id"
SECRET_KEY = "dummy-secret-access-key"
REGION = "us-east-1"
BUCKET = "bucket"
_START_TIMEOUT_SECONDS = 120
_PORT_NAMES = "master.port", "volume.port", "filer.port", "s3.port"


def get_client_environment(port):
    """Return the variables with which clients use only the server at `port`, and no user's configuration."""
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://{HOST}:{port}",
        "AWS_REGION": REGION,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": HOST,
        "no_proxy": HOST,
    }


def find_free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


class S3Server:
    """A context in which the server runs, with the bucket `BUCKET` and its data in `directory`."""

    def __init__(self, directory):
        self.is_seaweedfs = shutil.which("weed") is not None
        self._directory = directory
        self._ports = find_free_ports(2 * len(_PORT_NAMES))
        self.port = self._ports[_PORT_NAMES.index("s3.port")]
        self.client = boto3.client(
            "s3",
            endpoint_url=f"http://{HOST}:{self.port}",
            region_name=REGION,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}, read_timeout=90),
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def _build_command(self):
        if not self.is_seaweedfs:
            return [sys.executable, "-m", "moto.server", "--host", HOST, "--port", str(self.port)]
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {
            "name": "tests",
            "credentials": credentials,
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (self._directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        port_names = [*_PORT_NAMES, *(f"{name}.grpc" for name in _PORT_NAMES)]
        return [
            *("weed", "server", "-dir=.", "-s3", "-s3.config=s3.json", "-s3.iam=false", "-s3.port.iceberg=0"),
            *(f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false", "-master.peers=none"),
            *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-volume.minFreeSpace=0"),
            "-volume.max=64",
            *(f"-{name}={port}" for name, port in zip(port_names, self._ports, strict=True)),
        ]

    def start(self):
        """Start the server, and wait until it stores and returns an object."""
        log_path = self._directory / "server.log"
        with log_path.open("ab") as log:
            self._process = subprocess.Popen(
                self._build_command(),
                cwd=self._directory,
                stdout=log,
                stderr=log,
                env=os.environ
                | get_client_environment(self.port)
                | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"},
            )
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while time.monotonic() < deadline and self._process.poll() is None:
            with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                if not self.client.list_buckets()["Buckets"]:
                    self.client.create_bucket(Bucket=BUCKET)
                self.put("ready", b"x" * 4096)
                self.get("ready")
                return
            time.sleep(0.1)
        self.kill()
        raise RuntimeError(f"The S3 server did not start:\n{log_path.read_text()[-2000:]}")

    def kill(self):
        self._process.kill()
        self._process.wait()
        # SeaweedFS has no option for the directory of these sockets.
        for port in self._ports:
            for socket_path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                socket_path.unlink()

    def put(self, key, data):
        self.client.put_object(Bucket=BUCKET, Key=key, Body=data)

    def get(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()


class Proxy:
    """A context that forwards connections to `server_port`, and calls `on_request` before each request.

    `on_request(header)` may sleep, return the bytes of a response, or raise ConnectionError to drop the
    connection.
    """

    def __init__(self, server_port, on_request=lambda header: None):
        self.on_request = on_request
        self._server_port = server_port
        self._listener = socket.create_server((HOST, 0), backlog=128)
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self._forward_requests, args=self._listener.accept()[:1], daemon=True
                ).start()

    def _forward_requests(self, client):
        with suppress(OSError), client, socket.create_connection((HOST, self._server_port)) as server:
            for connection in client, server:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            responder = threading.Thread(target=_forward_responses, args=(server, client), daemon=True)
            responder.start()
            try:
                while data := client.recv(1 << 16):
                    is_header = data.startswith((b"GET /", b"HEAD /", b"PUT /", b"POST /"))
                    if is_header and (response := self.on_request(data.decode("latin-1"))):
                        client.sendall(response)
                    else:
                        server.sendall(data)
            finally:
                with suppress(OSError):
                    server.shutdown(socket.SHUT_RDWR)
                responder.join()


def _forward_responses(server, client):
    """`splice` keeps the bytes in the kernel, so that the proxy takes little from a benchmark's cores."""
    pipe_output, pipe_input = os.pipe()
    with suppress(OSError):
        while size := os.splice(server.fileno(), pipe_input, 1 << 20):
            while size:
                size -= os.splice(pipe_output, client.fileno(), size)
    with suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)
    os.close(pipe_output)
    os.close(pipe_input)
