"""A real PostgreSQL on loopback. Run as a script, it installs one if there is none."""

import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from burnish.system.servers import HOST, free_port

USER = "burnish"
# It has to be quoted in a URL, as generated passwords often do.
PASSWORD = "walrus@4711/pelican"
_CONDA = Path(sys.prefix) / "postgresql"


def find_programs():
    """Debian keeps the server's programs off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    found = shutil.which("initdb", path=os.pathsep.join(map(str, [*os.get_exec_path(), *debian, _CONDA / "bin"])))
    return Path(found).resolve().parent if found else None


def install():
    if os.geteuid() == 0 and shutil.which("apt-get"):
        subprocess.run(["apt-get", "update", "--quiet"])
        subprocess.run(
            ["apt-get", "install", "--quiet", "--yes", "--no-install-recommends", "postgresql"],
            env={**os.environ, "DEBIAN_FRONTEND": "noninteractive"},
        )
    if not find_programs() and shutil.which("micromamba"):
        subprocess.run(["micromamba", "create", "--yes", "--prefix", _CONDA, "--channel", "conda-forge", "postgresql"])
    if not find_programs():
        sys.exit(
            "PostgreSQL is not here, and could not be installed. Put its `initdb` on the PATH, "
            "run `sudo apt-get install postgresql`, or install micromamba and run again."
        )


@dataclass(frozen=True)
class Postgres:
    port: int

    def url(self, database, scheme="postgresql", password=PASSWORD):
        return f"{scheme}://{USER}:{quote(password, safe='')}@{HOST}:{self.port}/{database}"

    def sql(self, database, statement, *values):
        import psycopg2

        with closing(psycopg2.connect(self.url(database))) as connection:
            connection.autocommit = True
            cursor = connection.cursor()
            cursor.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    def create(self, database):
        self.sql("postgres", f"CREATE DATABASE {database}")


@contextmanager
def running_postgres():
    programs, port = find_programs(), free_port()
    assert programs, "PostgreSQL is not installed. `make test-cluster` installs it."
    # Not under pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        Path(folder, "password").write_text(PASSWORD)
        account = {}
        if os.geteuid() == 0:  # as whom PostgreSQL refuses to run
            nobody = pwd.getpwnam("nobody")
            account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, Path(folder, "password")):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)

        def call(program, *words):
            command = [programs / program, "--pgdata=data", *words]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, **account)
            log = Path(folder, "log")
            assert done.returncode == 0, done.stderr + (log.read_text() if log.exists() else "")

        login = [f"--username={USER}", "--pwfile=password", "--auth=scram-sha-256"]
        call("initdb", *login, "--encoding=UTF8", "--no-locale", "--no-sync")
        call("pg_ctl", "start", "--log=log", f"--options=-h {HOST} -p {port} -k '' -c fsync=off")
        try:
            yield Postgres(port)
        finally:
            call("pg_ctl", "stop", "--mode=immediate")


if __name__ == "__main__" and not find_programs():
    install()
