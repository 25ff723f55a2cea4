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

_ACCOUNT = re.compile(r"^\w+://[^/]*")
logging.getLogger("paramiko").addHandler(logging.NullHandler())  # it also logs what it raises


class _RefuseUnknownHosts(paramiko.MissingHostKeyPolicy):  # type: ignore[misc]
    def missing_host_key(self, client: Any, hostname: str, key: Any) -> None:
        """No other machine can pose as this one."""
        address = client.get_transport().getpeername()[0]
        if not ipaddress.ip_address(address).is_loopback:
            raise paramiko.SSHException(
                f"{hostname} is not in ~/.ssh/known_hosts: connect to it once with ssh"
            )


class _Sftp(SFTPFileSystem):  # type: ignore[misc]
    cachable = False  # fsspec's cache would hand out a connection that has broken

    def _connect(self) -> None:
        """fsspec's own would trust any host, and wait for a silent one for ever."""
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
        """A ? or a # is part of a name."""
        return _ACCOUNT.sub("", path) or "/"

    def ls(self, path: str, detail: bool = True) -> list[Any]:
        """A link to a file is listed as that file."""
        entries = [self._followed(entry) for entry in super().ls(path, detail=True)]
        return entries if detail else [entry["name"] for entry in entries]

    def _followed(self, entry: dict[str, Any]) -> dict[str, Any]:
        with suppress(FileNotFoundError, PermissionError):
            if entry["type"] == "link" and (target := self.info(entry["name"]))["type"] == "file":
                return dict(target)
        return entry

    def answers(self) -> bool:
        try:
            self.ftp.normalize(".")
        except (OSError, EOFError, paramiko.SSHException):
            return False
        return True


class _Connections:
    """The idle ones of each account. A login takes longer than most files do."""

    def __init__(self) -> None:
        self._idle: dict[str, list[_Sftp]] = defaultdict(list)
        self._login_lock = threading.Lock()  # OpenSSH drops logins when ten are in progress

    @contextmanager
    def borrow(self, url: str, stall_seconds: float) -> Iterator[tuple[Any, str]]:
        """Yield the URL's file system, and its path there."""
        idle = self._idle[urlsplit(url).netloc]
        system = _take_live(idle)
        if system is None:
            with self._login_lock:
                system = _Sftp(**_Sftp._get_kwargs_from_urls(url), timeout=stall_seconds)
        try:
            yield system, system._strip_protocol(url)
        except FileNotFoundError:
            idle.append(system)
            raise
        except BaseException:
            system.client.close()
            raise
        idle.append(system)


def _take_live(idle: list[_Sftp]) -> _Sftp | None:
    with suppress(IndexError):
        while not (system := idle.pop()).answers():
            system.client.close()
        return system
    return None


borrow_sftp = _Connections().borrow
