"""A real Valkey or Redis server on loopback, with the durable settings of the manual."""

import subprocess

import valkey

from tests.support.programs import eventually, free_port, program


class Valkey:
    def __init__(self, folder, *options):
        folder.mkdir(parents=True, exist_ok=True)
        self.port, self.folder = free_port(), folder
        self.url = f"valkey://127.0.0.1:{self.port}"
        self.client = valkey.Valkey("127.0.0.1", self.port, socket_timeout=5)
        self._options = ["--appendonly", "yes", "--appendfsync", "always", "--save", "", *options]

    def start(self):
        place = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", self.folder]
        self.process = subprocess.Popen([program("valkey-server"), *place, *self._options], stdout=subprocess.DEVNULL)
        eventually(self._answers)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None
        try:
            return self.client.ping()
        except valkey.AuthenticationError:
            return True
        except valkey.ValkeyError:
            return False

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
