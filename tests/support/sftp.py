"""A read-only SFTP server on the loopback address, for one user's key."""

import os
import socket
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import paramiko


class _KeyLogin(paramiko.ServerInterface):
    """Lets in any user who has the one key."""

    def __init__(self, user_key):
        self._user_key = user_key

    def get_allowed_auths(self, username):
        return "publickey"

    def check_auth_publickey(self, username, key):
        return paramiko.AUTH_SUCCESSFUL if key == self._user_key else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, chanid):
        return paramiko.OPEN_SUCCEEDED


class _LocalFiles(paramiko.SFTPServerInterface):
    """Serves this machine's files. A folder that is called `locked` cannot be listed."""

    def list_folder(self, path):
        if path.endswith("/locked"):
            return paramiko.SFTP_PERMISSION_DENIED
        return [
            paramiko.SFTPAttributes.from_stat(entry.stat(follow_symlinks=False), entry.name)
            for entry in os.scandir(path)
        ]

    def stat(self, path):
        try:
            return paramiko.SFTPAttributes.from_stat(os.stat(path))
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)

    def open(self, path, flags, attr):
        handle = paramiko.SFTPHandle(flags)
        handle.readfile = open(path, "rb")  # noqa: SIM115 (the handle closes it)
        return handle


@contextmanager
def sftp_server(user_key):
    """Run a server. Yield its `port`, its `host_key`, and the `sessions` that were opened."""
    listener = socket.create_server(("127.0.0.1", 0))
    _, port = listener.getsockname()
    server = SimpleNamespace(port=port, host_key=paramiko.ECDSAKey.generate(), sessions=[])

    def accept():
        with suppress(OSError):
            while True:
                connection, _ = listener.accept()
                session = paramiko.Transport(connection)
                session.add_server_key(server.host_key)
                session.set_subsystem_handler("sftp", paramiko.SFTPServer, _LocalFiles)
                server.sessions.append(session)
                session.start_server(threading.Event(), _KeyLogin(user_key))

    threading.Thread(target=accept, daemon=True).start()
    with listener:
        yield server
        listener.shutdown(socket.SHUT_RDWR)
    for session in server.sessions:
        session.close()
