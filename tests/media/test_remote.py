"""Downloads from servers on the loopback address."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import aiohttp.client
import paramiko
import pytest

from reelvec import MediaError
from reelvec.media import remote
from reelvec.media.discovery import list_media
from support.clips import write_clip
from support.sftp import sftp_server

BODY = b"0123456789"


def download(url):
    """Return the bytes of the one file that is listed at a URL or below it."""
    [(file_url, stamp)] = list_media([url]).files.items()
    with remote.local_copy(file_url, stamp) as (copy, _):
        return Path(copy).read_bytes()


@pytest.fixture
def web():
    """A web server's URL. /slow sends a byte every 50 ms, and /stalls sends one and no more."""
    ended = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path in ("/slow", "/stalls") else 404)
            self.send_header("Content-Length", str(len(BODY)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            for byte in BODY:
                self.wfile.write(bytes([byte]))
                if ended.wait(30 if self.path == "/stalls" else 0.05):
                    break

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        ended.set()
        server.shutdown()


def test_a_download_may_outlast_aiohttps_limit(web, monkeypatch):
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.2))
    monkeypatch.setattr("fsspec.implementations.http.HTTPFileSystem.cachable", False)
    monkeypatch.setattr("fsspec.implementations.http.HTTPFileSystem._cache", {})
    assert download(f"{web}/slow") == BODY


def test_a_download_that_stalls_is_given_up(web, monkeypatch):
    monkeypatch.setattr(remote, "STALL_SECONDS", 0.5)
    with pytest.raises(MediaError, match="/stalls: cannot be read: its server has stopped"):
        download(f"{web}/stalls")


def test_a_missing_page_is_gone(web):
    assert remote.is_gone(f"{web}/missing")


@pytest.fixture
def sftp(tmp_path, monkeypatch):
    """A server, and a home folder with the user's key. `url` gives a local path's URL."""
    (tmp_path / ".ssh").mkdir()
    user_key = paramiko.ECDSAKey.generate()
    user_key.write_private_key_file(str(tmp_path / ".ssh/id_ecdsa"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    with sftp_server(user_key) as server:
        server.url = lambda path: f"sftp://ann@127.0.0.1:{server.port}{path}"
        yield server


def remember_host(home, port, key):
    line = f"[127.0.0.1]:{port} {key.get_name()} {key.get_base64()}\n"
    (home / ".ssh/known_hosts").write_text(line)


def test_an_sftp_folder_is_kept_in_step(sftp, engine, videos):
    first = engine.index(sftp.url(videos))
    assert first.added == 3
    assert first.frames_encoded == 12

    (videos / "a.mp4").unlink()
    write_clip(videos / "deep/new.mp4", 8)
    second = engine.index(sftp.url(videos))
    assert second.added == 1
    assert second.unchanged == 2
    assert second.removed == 1
    assert second.frames_encoded == 4

    [hit] = engine.search(like=videos / "b.mp4", k=1)
    assert hit.path == sftp.url(videos / "b.mp4")


@pytest.mark.parametrize("name", ["视频 #1.mp4", "why? 100%20.mp4", "link.mp4"])
def test_any_listed_sftp_file_is_downloaded(sftp, tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "target").write_bytes(BODY)
    file = tmp_path / "folder" / name
    if name == "link.mp4":
        file.symlink_to(tmp_path / "target")
    else:
        file.write_bytes(BODY)
    assert download(sftp.url(file.parent)) == BODY


def test_an_sftp_folder_that_cannot_be_listed_is_reported(sftp, videos):
    write_clip(videos / "locked/d.mp4", 8)
    listing = list_media([sftp.url(videos)])
    assert len(listing.files) == 3
    assert [failure.path for failure in listing.failed] == [sftp.url(videos / "locked")]


def test_an_sftp_connection_is_used_again_until_it_breaks(sftp, videos):
    file = videos / "a.mp4"
    assert remote.is_gone(sftp.url(videos / "missing.mp4"))
    download(sftp.url(file))
    [session] = sftp.sessions
    session.close()
    assert download(sftp.url(file)) == file.read_bytes()


def test_an_sftp_host_whose_key_has_changed_is_refused(sftp, videos, tmp_path):
    remember_host(tmp_path, sftp.port, paramiko.ECDSAKey.generate())
    [failure] = list_media([sftp.url(videos)]).failed
    assert "does not match" in failure.reason


def test_another_machine_must_be_a_known_sftp_host(sftp, videos, tmp_path, monkeypatch):
    monkeypatch.setattr("ipaddress.IPv4Address.is_loopback", False)
    [failure] = list_media([sftp.url(videos)]).failed
    assert "is not in ~/.ssh/known_hosts" in failure.reason
    remember_host(tmp_path, sftp.port, sftp.host_key)
    assert len(list_media([sftp.url(videos)]).files) == 3
