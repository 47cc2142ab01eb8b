"""A throwaway authority, and files as a Kubernetes TLS Secret has them."""

import ssl

import trustme

from warmturn import Tls


class Authority:
    def __init__(self):
        self._authority = trustme.CA()

    def files(self, name="localhost"):
        issued = self._authority.issue_cert(name)
        chain, key = issued.cert_chain_pems[0].bytes(), issued.private_key_pem.bytes()
        return {"ca.crt": self._authority.cert_pem.bytes(), "tls.crt": chain, "tls.key": key}

    def write(self, folder, name="localhost"):
        folder.mkdir(parents=True, exist_ok=True)
        for file, content in self.files(name).items():
            (folder / file).write_bytes(content)

    def client(self, server_name="localhost", *, mutual=True):
        files = self.files("client")
        return Tls(files["ca.crt"], *((files["tls.crt"], files["tls.key"]) if mutual else (None, None)), server_name)

    def context(self, folder, *, mutual=True):
        """The same for an HTTP client, which reads its certificate from files."""
        self.write(folder, "client")
        context = ssl.create_default_context(cafile=folder / "ca.crt")
        if mutual:
            context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
        return context
