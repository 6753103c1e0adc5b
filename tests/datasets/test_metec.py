import functools
import hashlib
import http.server
import threading
import types

import pandas as pd
import pytest

from glt_jax import InputError, cli
from glt_jax.datasets import metec as metec_module

SERVED_BYTES = b"a,b\n"
SERVED_SHA256 = hashlib.sha256(SERVED_BYTES).hexdigest()


@pytest.fixture
def error_statuses():
    """The HTTP statuses with which the server answers its first requests."""
    return []


@pytest.fixture
def download(tmp_path, monkeypatch, error_statuses):
    """Returns a function that retrieves a file from a local server, which has only served.csv."""
    (tmp_path / "served.csv").write_bytes(SERVED_BYTES)
    monkeypatch.setattr("pooch.core.time", types.SimpleNamespace(sleep=lambda _: None))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(metec_module, "_resolve_path", lambda path: tmp_path / path)

    def download_file(file_name, sha256):
        upstream = metec_module._UpstreamFile(file_name, sha256)
        monkeypatch.setitem(metec_module._UPSTREAM_FILES, "releases", upstream)
        return metec_module._retrieve_upstream_file("releases")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if error_statuses:
                self.send_error(error_statuses.pop())
            else:
                super().do_GET()

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(metec_module, "_BASE_URL", f"http://127.0.0.1:{server.server_port}/")
        yield download_file
        server.shutdown()


@pytest.mark.parametrize("name", metec_module.DATASET_NAMES)
def test_the_conversion_reproduces_the_reference_files(metec, name, tmp_path, monkeypatch):
    (tmp_path / "metec").mkdir()
    (tmp_path / "metec" / "upstream").symlink_to((metec / "upstream").resolve())
    expected = pd.read_csv(metec / f"{name}.csv")
    monkeypatch.setenv("GLT_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(metec_module, "_BASE_URL", "no-download:")
    pd.testing.assert_frame_equal(
        pd.read_csv(metec_module.fetch_dataset(name)), expected, check_exact=True
    )


def test_a_download_with_the_expected_hash_is_stored(download):
    assert list(pd.read_csv(download("served.csv", SERVED_SHA256))) == ["a", "b"]


def test_a_download_is_retried_after_status_503(download, error_statuses):
    error_statuses.extend([503, 503, 503])
    assert list(pd.read_csv(download("served.csv", SERVED_SHA256))) == ["a", "b"]
    assert error_statuses == []


def test_an_existing_file_with_another_hash_is_not_overwritten(download, tmp_path):
    path = tmp_path / "upstream" / "served.csv"
    path.parent.mkdir()
    path.write_bytes(b"edited")
    with pytest.raises(InputError, match=r"upstream/served\.csv does not have.*left unchanged"):
        download("served.csv", SERVED_SHA256)
    assert path.read_bytes() == b"edited"


def test_the_fetch_command_prints_the_path_of_each_dataset(tmp_path, monkeypatch, capsys):
    paths = [tmp_path / "metec" / name for name in ("week.csv", "month.csv", "geometry.json")]
    (tmp_path / "metec").mkdir()
    for path in paths:
        path.touch()
    monkeypatch.setenv("GLT_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(metec_module, "_BASE_URL", "no-download:")
    assert cli.main(["fetch", "metec"]) == 0
    assert capsys.readouterr().out.splitlines() == [str(path) for path in paths]


def test_a_hash_mismatch_is_reported_and_the_file_is_discarded(download, tmp_path):
    with pytest.raises(InputError, match=r"served\.csv does not have the expected SHA-256 hash 00"):
        download("served.csv", "0" * 64)
    assert list((tmp_path / "upstream").iterdir()) == []


def test_a_failed_request_is_reported_as_a_download_error(download):
    with pytest.raises(InputError, match=r"Could not download .*absent\.csv \(HTTPError\)"):
        download("absent.csv", SERVED_SHA256)
