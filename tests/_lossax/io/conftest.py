import socket

import pytest
from etils.epath import backend, gpath
from fsspec.implementations.memory import MemoryFileSystem


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    """Serves every URL from memory, in an empty working folder. Returns the stored objects."""

    class Bucket(MemoryFileSystem):
        cachable = False
        store, pseudo_dirs = {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).split("://")[-1])

    class Backend(type(backend.fsspec_backend)):
        def fs(self, path):
            return Bucket()

    def no_network(*args, **kwargs):
        pytest.fail("the test reached for the network")

    monkeypatch.setattr(gpath._GPath, "_backend", Backend())
    monkeypatch.setattr(socket.socket, "connect", no_network)
    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    monkeypatch.chdir(tmp_path)
    yield Bucket.store
    assert not list(tmp_path.iterdir()), "a URL became a local path"
