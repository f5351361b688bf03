"""A throwaway PostgreSQL cluster on loopback. The fixtures are in conftest.py."""

import os
import shutil
import subprocess
import tempfile
from itertools import count
from pathlib import Path

import psycopg

from tests.tools import free_port, program, require


class Cluster:
    """Runs from ``with`` to its end. Its zone is far from UTC, to show up times that shift."""

    def __init__(self):
        asked = [program("pg_config", "PostgreSQL"), "--bindir"]
        self._programs = Path(subprocess.run(asked, capture_output=True, text=True).stdout.strip())
        require((self._programs / "initdb").is_file(), "PostgreSQL")  # a client has pg_config too
        self._names = (f"test_{number}" for number in count())
        self.port = free_port()

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="ratoon-postgres-"))
        if os.geteuid() == 0:
            shutil.chown(self.folder, "postgres")
        self._run("initdb", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.folder)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.folder} -c timezone=Pacific/Auckland"
        # Recovery would first sync every test's database, which takes a minute on a slow disk.
        options += " -c fsync=off"
        self._run("pg_ctl", "start", "--wait", "-o", options, "-l", self.folder / "log")

    def crash(self):
        """Stop at once, without a checkpoint, so that the next start has to recover."""
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def url(self, database="postgres", user="postgres"):
        return f"postgresql://{user}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty database."""
        name = next(self._names)
        execute(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    def _run(self, program, *arguments):
        # The server refuses to run as root.
        user = "postgres" if os.geteuid() == 0 else None
        command = [self._programs / program, "-D", self.folder / "data", *arguments]
        subprocess.run(command, user=user, cwd=self.folder, stdout=subprocess.DEVNULL, check=True)


def execute(url, statement, parameters=None):
    """Run SQL, and return its rows if it has any."""
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters)
        return None if cursor.description is None else cursor.fetchall()
