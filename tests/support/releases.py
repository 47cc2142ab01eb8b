"""Earlier releases, installed from this repository's history."""

import os
import subprocess
import sys

from tests.support.programs import ROOT

# Oldest first. Add each new release: what was written against it, or stored with it, must keep working.
RELEASES = ["ffb2aca", "7c00b82"]


def chart_of_release(commit, folder):
    """Unpacks a release's Helm chart under `folder`, and returns its path."""
    archive = subprocess.check_output(["git", "archive", commit, "deploy/helm"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder / "deploy/helm/warmturn"


def install_release(commit, folder):
    """Installs a release into `folder`, and returns the environment in which Python runs it instead of this code."""
    command = ["git", "rev-parse", "--verify", f"{commit}^{{commit}}"]
    found = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert found.returncode == 0, f"this clone lacks the release {commit}: run `git fetch --unshallow`"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*pip, f"git+{ROOT.as_uri()}@{found.stdout.strip()}"], check=True, capture_output=True)
    env = {"PYTHONPATH": str(folder)}
    where = [
        sys.executable,
        "-c",
        "import warmturn, warmturn_server; print(warmturn.__file__, warmturn_server.__file__)",
    ]
    assert subprocess.check_output(where, env=os.environ | env, text=True).count(str(folder)) == 2
    return env
