"""Where the frozen formats are, and how each is put back as the product would find it."""

import hashlib
import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
from sqlalchemy import make_url

from quantum.db import migrate
from quantum_plugins.cluster import Cluster

HERE = Path(__file__).parent
FORMATS = sorted(path for path in HERE.iterdir() if path.name.isdecimal())
# Indented, with an empty line between records, so that a change to one field is one line of a diff.
_SPREAD = ".spread"


def migrations():
    folders = {"quantum": Path(migrate.__file__).with_name("migrations") / "versions"}
    folders["cluster"] = Cluster.migrations
    return {
        f"{owner}/{path.name}": hashlib.sha256(path.read_text().encode()).hexdigest()
        for owner, folder in folders.items()
        for path in sorted(folder.glob("*.py"))
    }


def recorded(format, name):
    return json.loads((format / name).read_text())


def freeze_folder(source, target):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("quantum.db*"))
    for path in list(target.rglob("*.jsonl")):
        records = (msgspec.json.format(line, indent=1) for line in path.read_text().splitlines())
        Path(f"{path}{_SPREAD}").write_text("\n\n".join(records) + "\n")
        path.unlink()


def thaw_folder(source, target):
    shutil.copytree(source, target)
    for path in list(target.rglob(f"*{_SPREAD}")):
        lines = (msgspec.json.format(each, indent=-1) for each in path.read_text().split("\n\n"))
        path.with_suffix("").write_text("".join(f"{line}\n" for line in lines))
        path.unlink()
    return target


def thaw_sqlite(format, path):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript((format / "sqlite.sql").read_text())
    return path


def thaw_server(format, folder, postgres=None):
    """Fills a state folder and a database, and gives a config for them."""
    thaw_folder(format / "server", folder)
    config = (format / "server.conf").read_text() + f"\n[diary]\nfolder = {folder}\n"
    if postgres is None:
        thaw_sqlite(format, folder / "quantum.db")
        return config
    url = postgres.new_database()
    with postgres.connect(make_url(url).database) as connection:
        connection.execute((format / "postgresql.sql").read_text())
    return config.replace("[server]", f"[server]\ndatabase = {url}")


def answer(cloud, path, token):
    status, body, _ = cloud.http("GET", path, token=token)
    text = json.dumps([status, body]).replace(cloud.api.url, "")
    # It follows the server's config.
    return json.loads(re.sub(r'"cursor": "[^"]*"', '"cursor": ""', text))


def lost(old, new, path=""):
    """What `new` lacks of `old`, or has otherwise. A later release may add fields, and reorder."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [each for key in old for each in lost(old[key], new.get(key, ...), f"{path} {key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        nearest = (min((lost(item, other, path) for other in new), key=len) for item in old)
        return [each for losses in nearest for each in losses]
    return [] if old == new else [f"{path}: {old!r} is now {new!r}"]
