"""The quickstart, with a metrics writer that keeps the run in an SQLite database.

jssl train --config=own_writer.py
sqlite3 runs/own_writer/runs.db "SELECT step, value FROM metrics WHERE name = 'knn_top1'"
"""

import json
import sqlite3

import jssl

TABLES = """
CREATE TABLE IF NOT EXISTS runs (run PRIMARY KEY, config, status);
CREATE TABLE IF NOT EXISTS metrics (run, step, name, value);
CREATE TABLE IF NOT EXISTS pictures (run, step, name, png);
"""


class Database:
    def __init__(self, run, file):
        self.id, self.db = run.id, sqlite3.connect(run.workdir / file)
        self.db.executescript(TABLES)
        with self.db:
            self.db.execute("REPLACE INTO runs VALUES (?, ?, 'running')", (run.id, json.dumps(run.config)))
            # A resumed run has the same id, and takes the steps after its checkpoint again.
            for table in "metrics", "pictures":
                self.db.execute(f"DELETE FROM {table} WHERE run = ? AND step > ?", (run.id, run.step))

    def write(self, row):
        values = [(self.id, row["step"], name, value) for name, value in row.items() if name != "step"]
        with self.db:
            self.db.executemany("INSERT INTO metrics VALUES (?, ?, ?, ?)", values)

    def picture(self, name, step, path):
        with self.db:
            self.db.execute("INSERT INTO pictures VALUES (?, ?, ?, ?)", (self.id, step, name, path.read_bytes()))

    def close(self, status):
        with self.db:
            self.db.execute("UPDATE runs SET status = ? WHERE run = ?", (status, self.id))
        self.db.close()


def get_config():
    config = jssl.base_config("quickstart")
    config.tracking.writers = ("tensorboard", f"{__file__}:Database")
    config.tracking.options = {"Database": {"file": "runs.db"}}
    return config
