"""Renders the chart, and runs its containers' commands as processes on loopback."""

import base64
import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from tests.support.programs import ROOT, program

CHART = ROOT / "deploy/helm/warmturn"


def helm_template(values, release="warmturn"):
    command = [program("helm"), "template", release, CHART, "--namespace=chat", "--kube-version=1.34.0", "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values, release="warmturn"):
    """By kind and name."""
    result = helm_template(values, release)
    assert result.returncode == 0, result.stderr
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(result.stdout) if item}


def files_in(objects):
    """The contents of Secrets and ConfigMaps, by their names."""
    readers = {"Secret": base64.b64decode, "ConfigMap": str.encode}
    return {
        name: {key: readers[kind](value) for key, value in item["data"].items()}
        for (kind, name), item in objects.items()
        if kind in readers
    }


class Pod:
    """Its volumes are folders under `root`. `rewrites` replace the cluster's addresses, in arguments and files."""

    def __init__(self, workload, files, root, rewrites=None, *, entrypoint=(), more=()):
        spec = workload["spec"]["template"]["spec"]
        (self.container,), self.root, self._rewrites = spec["containers"], root, rewrites or {}
        self._mounts = {mount["mountPath"]: mount["name"] for mount in self.container["volumeMounts"]}
        for name in self._mounts.values():
            (root / name).mkdir(parents=True, exist_ok=True)
        for volume in spec.get("volumes", ()):
            source = volume.get("secret", {}).get("secretName") or volume.get("configMap", {}).get("name")
            for name, content in files[source].items() if source else ():
                (root / volume["name"] / name).write_text(self._localize(content.decode()))
        env = {}
        for variable in self.container.get("env", ()):
            secret = variable.get("valueFrom", {}).get("secretKeyRef")
            env[variable["name"]] = (
                files[secret["name"]][secret["key"]].decode() if secret else self._localize(variable["value"])
            )
        words = [*self.container.get("command", entrypoint), *self.container.get("args", ()), *more]
        self._command = [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], self._localize(word)) for word in words]
        path = [str(program("haproxy").parent), str(Path(sys.executable).parent), os.defpath]
        inherited = {name: os.environ[name] for name in ("PYTHONPATH", "WARMTURN_THREADS") if name in os.environ}
        self._env = {**inherited, **env, "PATH": os.pathsep.join(path)}

    @property
    def log(self):
        return (self.root / "log").read_text()

    def start(self):
        with (self.root / "log").open("a") as log:
            self.process = subprocess.Popen(self._command, env=self._env, cwd=self.root, stdout=log, stderr=log)
        return self

    def connections(self):
        found = {}
        for child in self._children():
            with suppress(psutil.NoSuchProcess):
                found[child.name(), child.pid] = [(own.laddr, own.raddr, own.status) for own in child.net_connections()]
        return found

    def kill(self):
        for child in self._children():
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self.process.kill()
        self.process.wait()

    def _children(self):
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def _localize(self, text):
        for old, new in self._rewrites.items():
            text = text.replace(old, new)
        mounts = "|".join(map(re.escape, self._mounts))
        return re.sub(rf"(?<![\w/])({mounts})\b", lambda match: str(self.root / self._mounts[match[1]]), text)
