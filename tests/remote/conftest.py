import uuid
from dataclasses import dataclass

import pytest

from tools.s3_server import BUCKET, Proxy, S3Server, get_client_environment


@dataclass
class Prefix:
    """A test's own prefix on the server. The clients under test connect through `proxy`."""

    server: S3Server
    proxy: Proxy
    key: str

    @property
    def url(self):
        return f"s3://{BUCKET}/{self.key}"

    def put(self, name, data):
        self.server.put(f"{self.key}/{name}", data.encode() if isinstance(data, str) else data)
        return f"{self.url}/{name}"

    def get(self, name):
        return self.server.get(f"{self.key}/{name}")

    def delete(self, name):
        self.server.client.delete_object(Bucket=BUCKET, Key=f"{self.key}/{name}")

    def upload(self, directory):
        for path in directory.rglob("*"):
            if path.is_file():
                self.put(str(path.relative_to(directory)), path.read_bytes())
        return self.url


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    with Proxy(s3_server.port) as proxy:
        for name, value in get_client_environment(proxy.port).items():
            monkeypatch.setenv(name, value)
        yield Prefix(s3_server, proxy, uuid.uuid4().hex)
