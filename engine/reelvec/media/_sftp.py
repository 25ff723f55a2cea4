"""SFTP through fsspec and paramiko, with the host's key checked and connections used again."""

import ipaddress
import logging
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import paramiko  # type: ignore[import-untyped]
from fsspec.implementations.sftp import SFTPFileSystem

_SCHEME_AND_ACCOUNT = re.compile(r"^\w+://[^/]*")
logging.getLogger("paramiko").addHandler(logging.NullHandler())  # it also logs what it raises


class _RefuseUnknownHosts(paramiko.MissingHostKeyPolicy):  # type: ignore[misc]
    """Refuses a host whose key is not known, unless it is this machine, which none can pose as."""

    def missing_host_key(self, client: Any, hostname: str, key: Any) -> None:
        address, *_ = client.get_transport().getpeername()
        if not ipaddress.ip_address(address).is_loopback:
            raise paramiko.SSHException(
                f"{hostname} is not in ~/.ssh/known_hosts: connect to it once with ssh"
            )


class _SftpConnection(SFTPFileSystem):  # type: ignore[misc]
    """One logged-in connection, as a file system of fsspec's."""

    cachable = False  # fsspec's cache would hand out a connection that has broken

    def _connect(self) -> None:
        """Log in. fsspec's own way would trust any host, and wait for a silent one for ever."""
        self.client = paramiko.SSHClient()
        self.client.load_system_host_keys()
        self.client.set_missing_host_key_policy(_RefuseUnknownHosts)
        try:
            self.client.connect(self.host, **self.ssh_kwargs)
            self.ftp = self.client.open_sftp()
        except BaseException:
            self.client.close()
            raise
        self.ftp.get_channel().settimeout(self.ssh_kwargs["timeout"])

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        """Return a URL's path on the server. A ? or a # is part of a name."""
        return _SCHEME_AND_ACCOUNT.sub("", path) or "/"

    def ls(self, path: str, detail: bool = True) -> list[Any]:
        """List a folder. A link to a file is listed as that file."""
        entries = [self._follow_link(entry) for entry in super().ls(path, detail=True)]
        return entries if detail else [entry["name"] for entry in entries]

    def is_alive(self) -> bool:
        """Say whether the server still answers."""
        try:
            self.ftp.normalize(".")
        except (OSError, EOFError, paramiko.SSHException):
            return False
        return True

    def _follow_link(self, entry: dict[str, Any]) -> dict[str, Any]:
        if entry["type"] == "link":
            with suppress(FileNotFoundError, PermissionError):
                target = self.info(entry["name"])
                if target["type"] == "file":
                    return dict(target)
        return entry


class _SftpPool:
    """The idle connections of each account, kept because a login takes longer than most files."""

    def __init__(self) -> None:
        self._idle: dict[str, list[_SftpConnection]] = defaultdict(list)
        self._login_lock = threading.Lock()  # OpenSSH drops logins when ten are in progress

    @contextmanager
    def borrow(self, url: str, stall_seconds: float) -> Iterator[tuple[Any, str]]:
        """Yield a connection to the URL's account, and the URL's path there.

        The connection goes back to the pool, unless the block fails for more than a missing file.
        """
        idle = self._idle[urlsplit(url).netloc]
        connection = _take_live(idle)
        if connection is None:
            account = _SftpConnection._get_kwargs_from_urls(url)
            with self._login_lock:
                connection = _SftpConnection(**account, timeout=stall_seconds)
        try:
            yield connection, connection._strip_protocol(url)
        except FileNotFoundError:
            idle.append(connection)
            raise
        except BaseException:
            connection.client.close()
            raise
        idle.append(connection)


def _take_live(idle: list[_SftpConnection]) -> _SftpConnection | None:
    """Take a connection that still works out of the list, and close the broken ones on the way."""
    while True:
        try:
            connection = idle.pop()  # with no test before it, since other threads pop too
        except IndexError:
            return None
        if connection.is_alive():
            return connection
        connection.client.close()


CONNECTIONS = _SftpPool()
