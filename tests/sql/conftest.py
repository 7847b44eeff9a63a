import itertools
import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import duckdb
import psycopg
import pytest

PLANTS = """
CREATE TABLE plant(id INTEGER PRIMARY KEY, name TEXT, bed TEXT, height INTEGER, price DOUBLE PRECISION);
INSERT INTO plant VALUES (1,'fern','north',40,4.5),(2,'aloe','south',25,7.25),(3,'mint','north',25,1.5),
    (4,'yucca','east',90,12.0),(5,'basil','south',30,NULL),(6,'sage','north',25,NULL);
"""


class Server:
    """A throwaway PostgreSQL server on loopback, with the superuser `boss` and the plain role `reader`."""

    password = "s3cret-Pa55"

    def __init__(self, programs):
        self.programs = programs
        self.folder = Path(tempfile.mkdtemp(prefix="aupair-pg-"))
        # PostgreSQL refuses to run as root.
        self.user = "nobody" if os.geteuid() == 0 else None
        if self.user:
            shutil.chown(self.folder, self.user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        (self.folder / "password").write_text(self.password)
        (self.folder / "password").chmod(0o644)
        self.call(
            "initdb", "-D", "data", "-U", "boss", "-A", "md5", "--pwfile=password", "-N", "-E", "UTF8", "--no-locale"
        )
        self.numbers = itertools.count()

    def call(self, program, *arguments):
        command = [self.programs / program, *arguments]
        subprocess.run(command, cwd=self.folder, user=self.user, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self.folder} -F"
        self.call("pg_ctl", "start", "-w", "-D", "data", "-l", "log", "-o", options)

    def stop(self):
        self.call("pg_ctl", "stop", "-w", "-D", "data", "-m", "fast")

    def url(self, name="postgres", role="reader", password=password):
        return f"postgresql://{role}:{password}@127.0.0.1:{self.port}/{name}"

    def execute(self, sql, name="postgres"):
        with psycopg.connect(self.url(name, "boss"), autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None


@pytest.fixture(scope="session")
def server():
    on_path = shutil.which("initdb")
    found = Path(on_path) if on_path else max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if found is None:
        pytest.skip("PostgreSQL's server programs are not installed")
    server = Server(found.parent)
    server.start()
    try:
        server.execute(f"CREATE ROLE reader LOGIN PASSWORD '{server.password}'; GRANT pg_read_all_data TO reader")
        yield server
    finally:
        server.stop()
        shutil.rmtree(server.folder)


@dataclass
class Database:
    """A database that a test owns and may write to."""

    engine: str
    location: str
    server: Server | None = None

    @property
    def name(self):
        return self.location.rpartition("/")[2]

    def execute(self, script):
        if self.engine == "postgres":
            return self.server.execute(script, self.name)
        with closing((sqlite3 if self.engine == "sqlite" else duckdb).connect(self.location)) as connection:
            (connection.executescript if self.engine == "sqlite" else connection.execute)(script)
        return None


@pytest.fixture(scope="session")
def create(request, tmp_path_factory):
    def create(engine, script=PLANTS):
        if engine == "postgres":
            server = request.getfixturevalue("server")
            name = f"db{next(server.numbers)}"
            server.execute(f"CREATE DATABASE {name}")
            database = Database(engine, server.url(name), server)
        else:
            database = Database(engine, str(tmp_path_factory.mktemp(engine) / f"garden.{engine}"))
        database.execute(script)
        return database

    return create


@pytest.fixture(scope="session", params=["sqlite", "duckdb", "postgres"])
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def plants(create, engine):
    """A database of each engine that no test changes."""
    return create(engine)


@pytest.fixture(scope="session")
def judge():
    """Score a query against a reference."""
    import dspy

    return lambda domain, gold, sql: domain.score(dspy.Example(question="?", sql=gold), dspy.Prediction(sql=sql))


@pytest.fixture(scope="session")
def verify():
    """Verify a query."""
    import dspy

    return lambda domain, sql, **inputs: domain.verify({"question": "?", **inputs}, dspy.Prediction(sql=sql))
