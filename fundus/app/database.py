"""The `gradings.sqlite` database. Answers are append-only, with the author and time of each."""

import json
import secrets
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fundus.core.errors import UserError

FORMAT = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE tokens (person TEXT PRIMARY KEY, token TEXT NOT NULL);
CREATE TABLE photographs (
    id INTEGER PRIMARY KEY, name BLOB NOT NULL, uploaded INTEGER NOT NULL, stamp TEXT NOT NULL, sha256 TEXT
);
CREATE TABLE screenings (
    photograph INTEGER REFERENCES photographs, bundle TEXT, screening TEXT NOT NULL, PRIMARY KEY (photograph, bundle)
);
CREATE TABLE answers (
    id INTEGER PRIMARY KEY, photograph INTEGER NOT NULL REFERENCES photographs, kind TEXT NOT NULL,
    person TEXT NOT NULL, time TEXT NOT NULL, answer TEXT NOT NULL
);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Database:
    def __init__(self, path: Path) -> None:
        path.touch(0o600)
        self._lock, self._connection = threading.Lock(), sqlite3.connect(path, check_same_thread=False)
        try:
            (version,) = self.fetch_rows("PRAGMA user_version")[0]
            (table_count,) = self.fetch_rows("SELECT count(*) FROM sqlite_master")[0]
        except sqlite3.DatabaseError as error:
            raise UserError(f"{path} is damaged, or was not written by fundus: {error}.") from None
        if version > FORMAT:
            raise UserError(f"{path} has format {version}, newer than the {FORMAT} that this version reads. Upgrade.")
        if not version and table_count:
            raise UserError(f"{path} was not written by fundus. Give another out=.")
        # Unlike WAL, the default rollback journal keeps all data in one file and works on network file systems.
        self._connection.executescript("PRAGMA synchronous = EXTRA; PRAGMA foreign_keys = ON;")
        if not version:
            self._connection.executescript(_SCHEMA)

    def fetch_rows(self, query: str, *values: Any) -> list[Any]:
        with self._lock:
            return self._connection.execute(query, values).fetchall()

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield the connection in a transaction that is committed to disk on exit, or rolled back on an error."""
        with self._lock, self._connection:
            yield self._connection

    def read_settings(self) -> dict[str, Any]:
        return {key: json.loads(value) for key, value in self.fetch_rows("SELECT key, value FROM settings")}

    def save_settings(self, settings: dict[str, Any]) -> None:
        with self.open_transaction() as connection:
            pairs = [(key, json.dumps(value)) for key, value in settings.items()]
            connection.executemany("INSERT OR REPLACE INTO settings VALUES (?, ?)", pairs)

    def sync_tokens(self, roles: dict[str, str]) -> dict[str, str]:
        """Return a token per person in `roles`. The token of a removed person, or of a changed role, is revoked."""
        stored_tokens = dict(self.fetch_rows("SELECT person, token FROM tokens"))
        tokens = {name: stored_tokens.get(f"{role} {name}") or secrets.token_hex(16) for name, role in roles.items()}
        with self.open_transaction() as connection:
            connection.execute("DELETE FROM tokens")
            pairs = [(f"{roles[name]} {name}", token) for name, token in tokens.items()]
            connection.executemany("INSERT INTO tokens VALUES (?, ?)", pairs)
        return tokens
