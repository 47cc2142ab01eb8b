"""Programs written against a release, and what users stored with it, work with this server."""

import os
import re
import subprocess
import sys

import pytest

import warmturn
from tests.support.heavy import connect, long_export, write_keys
from tests.support.metrics import scrape
from tests.support.models import letters_only
from tests.support.programs import ROOT, eventually, free_port
from tests.support.refusals import refuses
from tests.support.releases import RELEASES, install_release
from tests.support.server import run_server_command


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    return install_release(request.param, tmp_path_factory.mktemp("release"))


def test_its_client_gets_the_same_results_and_metrics(release, serve):
    def observe(server_env):
        metrics = f"127.0.0.1:{free_port()}"
        server = serve("--precision", "fp32", "--metrics-listen", metrics, env=server_env)
        command = [sys.executable, "-P", ROOT / "tests/support/client_program.py", server.address]
        output = subprocess.check_output(command, env=os.environ | release, text=True)
        return output, {(sample.name, *sorted(sample.labels.items())) for sample in scrape(metrics)}

    (old_output, old_metrics), (new_output, new_metrics) = observe(release), observe(None)
    assert len(old_output.splitlines()) == 18
    assert new_output == old_output
    assert len(old_metrics) > 50
    assert old_metrics <= new_metrics


@pytest.mark.parametrize("command", ["serve", "compile", "check"])
def test_its_flags_are_still_there(release, command):
    old, new = (
        set(re.findall(r"^ +(?:-\w, )?(--[a-z-]+)", run_server_command(command, "--help", env=env).stdout, re.M))
        for env in (release, None)
    )
    assert "--model" in old
    assert old <= new


def test_its_store_exports_and_compiled_folder_open_whole(release, serve, tiny_model, store_url, tmp_path):
    folder = tmp_path / "compiled"
    options = "--model", tiny_model, "--device", "cpu", "--data-dir", tmp_path, "--output", folder
    assert run_server_command("compile", *options, env=release).returncode == 0
    old = serve("--store", store_url, model=folder, env=release)
    session = old.client.create_session(session_id="chat", system_prompt="Één zin.", ttl=9999, **letters_only(9))
    first = session.generate("Hi", request_id="first", top_logprobs=2).result()
    info, messages, export = session.info(), list(session.messages()), session.export(include_cache=True)
    expected = session.fork().generate("And?").result()
    old.stop()

    client = serve("--store", store_url, model=folder).client
    assert client.session("chat").info() == info
    replay = client.session("chat").generate("Hi", request_id="first", top_logprobs=2).result()
    assert (replay.finish.replayed, replay.ids, replay.logprobs) == (True, first.ids, first.logprobs)
    imported = client.import_session(export, session_id="copy")
    assert imported.imported.cached_token_count > first.finish.usage.prompt_token_count
    for session in (client.session("chat"), imported):
        assert list(session.messages()) == messages
        assert session.generate("And?").result().ids == expected.ids


def test_what_it_stores_counts_against_byte_quotas_and_opens_past_them(release, serve, store_url, tmp_path):
    """Both releases run on one store, as in a rolling update."""
    old = serve("--store", store_url, env=release).client
    large = old.import_session(data := long_export(600, "x" * 1000, num_kept=2), session_id="before")
    keys = write_keys(tmp_path / "keys.toml", {"default": {"max_stored_bytes": 1_000_000}})
    with connect(serve("--store", store_url, "--api-keys", keys, "--max-session-size", "100kB"), "default") as client:

        def has_room():
            return not refuses(lambda: client.create_session().delete(), warmturn.QuotaExceededError)

        assert has_room()
        assert client.session("before").export() == large.export()
        with pytest.raises(warmturn.SessionTooLargeError):
            client.session("before").generate("Hi").result()
        during = old.import_session(data, session_id="during")
        eventually(lambda: not has_room())
        during.delete()
        eventually(has_room)
        client.session("before").rewind(2)
        assert client.session("before").generate("Hi", **letters_only(2)).result().text
