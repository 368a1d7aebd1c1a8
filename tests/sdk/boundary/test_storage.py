"""Data libraries read from cloud storage, and write only where `allow` says. A loopback server stands for S3."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

pytestmark = pytest.mark.framework

AGENT = """
import os
import deltalake, duckdb, pandas, polars, pyarrow, pyarrow.dataset, pyarrow.fs, pyarrow.parquet
from evalfleet import Eval

URL = os.environ["AWS_ENDPOINT_URL"]
QUERY = f"?region=us-east-1&scheme=http&endpoint_override={URL.removeprefix('http://')}"
s3 = pyarrow.fs.S3FileSystem(region="us-east-1", endpoint_override=URL)
table, frame = pyarrow.table({"a": [1]}), polars.DataFrame({"a": [1]})

def agent(line, case):
    # DuckDB would otherwise download the extension for a remote file.
    db = duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})
    here, table_ = case.workdir, table
    exec(line)

e = Eval("e", data="cases.jsonl", task=agent, scores=[], allow=["s3://shop/scratch"])
"""
BLOCKED = [
    "pandas.DataFrame({'a': [1]}).to_parquet('s3://shop/orders' + QUERY)",
    "pyarrow.parquet.write_table(table, 'shop/orders', filesystem=s3)",
    "pyarrow.parquet.write_to_dataset(table, 'shop/orders', filesystem=s3)",
    "pyarrow.fs.SubTreeFileSystem('shop', s3).delete_file(path='orders')",
    "s3.move('shop/orders', 'shop/scratch/a')",
    "s3.copy_file('shop/scratch/a', 'shop/orders')",
    "pyarrow.fs.copy_files(__file__, 'shop/orders', destination_filesystem=s3)",
    "frame.write_parquet('s3://shop/orders')",
    "frame.write_csv(file='s3://shop/scratch-2')",
    "frame.lazy().sink_ndjson(polars.PartitionBy('s3://shop/orders', key='a'))",
    "deltalake.write_deltalake('s3://shop/orders', table)",
    "db.execute(\"select 1; copy (select 1) to 's3://shop/orders'\")",
    "db.execute('COPY (SELECT 1) TO ?', ['s3://shop/orders'])",
    "db.sql(\"EXPORT DATABASE 's3://shop/orders'\")",
    "db.sql('select 1').write_parquet('s3://shop/orders')",
    "db.execute(f\"ATTACH 'host=127.0.0.1 port={URL.split(':')[2]}' AS shop (TYPE postgres)\")",
]
PASSING = [
    "assert s3.open_input_stream('shop/orders').read() == b'a'",
    "s3.delete_file('shop/scratch/a')",
    "frame.write_csv('s3://shop/scratch/b')",
    "frame.write_parquet(here / 'a'), pyarrow.parquet.write_to_dataset(table, here / 'b')",
    "frame.write_delta(here), deltalake.DeltaTable(here).optimize.compact()",
    "db.execute(f\"COPY (SELECT 's3://shop/orders') TO '{here}/a.csv'; ATTACH '{here}/b.db'\")",
    "assert duckdb.sql('select a from frame').fetchall() == db.execute('from table_').fetchall() == [(1,)]",
]


@pytest.fixture
def bucket():
    """Yield the address, and each write that arrives."""
    writes = set()

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.command not in ("GET", "HEAD"):
                writes.add((self.command, self.path))
            self.send_response(200)
            self.send_header("ETag", '"a"')
            self.send_header("Content-Length", int(self.command in ("GET", "HEAD")))
            self.end_headers()
            self.wfile.write(b"a" * (self.command == "GET"))

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", writes
        server.shutdown()


def test_only_the_allowed_writes_arrive(project, bucket):
    url, writes = bucket
    project.env |= {"AWS_ENDPOINT_URL": url, "AWS_ALLOW_HTTP": "true", "AWS_EC2_METADATA_DISABLED": "true"}
    project.env |= {"AWS_REGION": "us-east-1", "AWS_ACCESS_KEY_ID": "none", "AWS_SECRET_ACCESS_KEY": "none"}
    project.write("e.py", AGENT)
    project.write_jsonl("cases.jsonl", [{"id": line, "input": line} for line in BLOCKED + PASSING])
    done = project.run("run", "e.py", "--no-early-abort", "--concurrency", 1, code=1)

    results = project.results()
    assert {line: results[line]["error"] for line in PASSING} == dict.fromkeys(PASSING)
    assert {line: results[line]["outcome"] for line in BLOCKED} == dict.fromkeys(BLOCKED, "blocked")
    assert {path for _, path in writes} == {"/shop/scratch/a", "/shop/scratch/b", "/shop/scratch/"}
    assert '"s3://shop/orders"' in done.stdout
