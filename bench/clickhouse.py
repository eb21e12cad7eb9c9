"""A plain HTTP client, for baselines and checks that owe nothing to swath."""

import base64
import http.client
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO
from urllib.parse import urlencode, urlsplit

from harness import Project, embedded

WRITER = """<clickhouse><users><writer>
<password>writer</password><profile>default</profile><default_database>default</default_database>
<grants><query>GRANT SELECT, INSERT ON default.*</query></grants>
</writer></users></clickhouse>"""


class ClickHouse:
    def __init__(self, project: Project) -> None:
        self.project, self.address = project, urlsplit(project.url)
        self.writer = Project(project.folder, f"http://writer:writer@127.0.0.1:{self.address.port}")

    def post(self, body: str | bytes | BinaryIO, **settings: object) -> bytes:
        connection = http.client.HTTPConnection("127.0.0.1", self.address.port, blocksize=1 << 20)
        login = base64.b64encode(f"{self.address.username}:{self.address.password}".encode())
        defaults = {"wait_end_of_query": 1, "max_partitions_per_insert_block": 0}
        path = "/?" + urlencode(defaults | settings)
        connection.request("POST", path, body, {"Authorization": f"Basic {login.decode()}"})
        reply = connection.getresponse()
        content = reply.read()
        assert reply.status == 200, content
        return content

    def sql(self, statement: str, **settings: object) -> str:
        return self.post(statement, **settings).decode().strip()

    def clear(self) -> None:
        for table in self.sql("SHOW TABLES").splitlines():
            self.sql(f"DROP TABLE `{table}` SYNC")

    def reset(self, table: str, like: str | None = None) -> None:
        """Forget swath's state, and make a table empty or a copy of another."""
        self.project.swath("teardown", "--force")
        self.sql(f"TRUNCATE TABLE {table} SYNC")
        if like:
            self.sql(f"ALTER TABLE {table} ATTACH PARTITION ALL FROM {like}")
        self.calm()

    def calm(self) -> None:
        """Wait until the last contestant's merges and disk writes cannot slow the next."""
        while self.sql("SELECT count() FROM system.merges") != "0":
            time.sleep(0.1)
        os.sync()

    def fingerprint(self, rows: str, columns: str = "*") -> str:
        return self.sql(f"SELECT count(), sum(cityHash64(tuple({columns}))) FROM {rows}")

    def queries_so_far(self) -> int:
        return int(self.sql("SELECT value FROM system.events WHERE event = 'InitialQuery'"))


@contextmanager
def server() -> Iterator[ClickHouse]:
    with embedded("clickhouse", {".swath/clickhouse/users.d/writer.xml": WRITER}) as project:
        yield ClickHouse(project)
