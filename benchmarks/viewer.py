"""How long each page of the viewer takes on a large store, served by `evalfleet serve`.

python -m benchmarks.viewer [--trials N] [--postgres] [--home DIR]
"""

import argparse
import json
import re
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import httpx
from sqlalchemy import delete

from benchmarks import viewer_store
from evalfleet_core.base.settings import Settings
from evalfleet_registry.store.db.migrate import open_store
from evalfleet_registry.store.experiments import cases
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.schema import comparisons
from evalfleet_registry.viewer.experiment.table import ROWS
from tests.support import Postgres
from tests.support.browser import chromium
from tests.support.services import Serve

_IDS_FILE = "viewer-benchmark.json"
_UNFINISHED = re.compile('id="(unread|behind|testing)"')
_POLL_S = 0.25


class Timing(NamedTuple):
    first_s: float
    slowest_s: float
    whole_s: float | None
    """Until the page had nothing left to read, if that took more than the first request."""
    repeated_s: float
    size_bytes: int


def addresses(ids, case_id):
    """Every page, and each kind of state of the results table, by name."""

    def at(role, tail="", **query):
        return f"/experiments/{ids[role]}{tail}?{urlencode(query)}"

    last_page = max(1, ids["trials"] // ROWS)
    pair = {side: ids[side] for side in ("baseline", "candidate")}
    one_run = dict.fromkeys(pair, ids["candidate"]) | {"case": case_id, "trial": 1, "baseline_trial": 0}
    return {
        "Experiments": "/",
        "Experiments of one eval": "/?name=support",
        "… of a nightly eval": "/?name=nightly-0",
        "… by verdict": "/?verdict=red",
        "Suite": f"/suites/{ids['suite']}",
        "Experiment": at("candidate"),
        "… last page": at("candidate", page=last_page),
        "… by outcome": at("candidate", outcome="timeout"),
        "… by failing score": at("candidate", failing="correct"),
        "… by tag": at("candidate", slice="tag=refund"),
        "… slowest first": at("candidate", sort="duration", order="desc"),
        "… by a score, middle page": at("candidate", sort="score:tone", page=max(1, last_page // 2)),
        "… search, few matches": at("candidate", q="P0012"),
        "… search, a quarter match": at("candidate", q="казань"),
        "… search, nearly all match": at("candidate", q="parcel"),
        "… search, filters and sort": at(
            "candidate", q="zürich", failing="tone", slice="tag=refund", sort="cost"
        ),
        "Running experiment": at("running"),
        "… running, slowest first": at("running", sort="duration", order="desc"),
        "… running, search": at("running", q="P0012"),
        "Experiment with a 5 MB output": at("large"),
        "Trial": at("candidate", "/trial", case=case_id, trial=0),
        "Trial of 3,000 spans": at("large", "/trial", case="spans", trial=0),
        "Trial with a 5 MB output": at("large", "/trial", case="output", trial=0),
        "Comparison": f"/compare?candidate={ids['candidate']}",
        "… with a what-if": f"/compare?{urlencode(pair | {'tolerance': 0.1})}",
        "Comparison of a case": f"/compare/case?{urlencode(pair | {'case': case_id})}",
        "… of two trials of one run": f"/compare/case?{urlencode(one_run)}",
        "Fleet": "/fleet",
        "Datasets": "/datasets",
        "Dataset": f"/datasets/{ids['dataset']}",
        "Record": f"/datasets/{ids['dataset']}/records/{case_id}",
    }


def time_page(client, address):
    def request():
        asked = time.perf_counter()
        response = client.get(address).raise_for_status()
        return time.perf_counter() - asked, response

    started = time.perf_counter()
    first_s, response = request()
    slowest_s, whole_s = first_s, None
    while _UNFINISHED.search(response.text) or _is_waiting(address, response):
        if address.startswith(("/compare", "/suites")):
            time.sleep(_POLL_S)
        took_s, response = request()
        slowest_s, whole_s = max(slowest_s, took_s), time.perf_counter() - started
    repeated_s, response = request()
    return Timing(first_s, max(slowest_s, repeated_s), whole_s, repeated_s, len(response.content))


def _is_waiting(address, response):
    """A comparison of ended experiments is live only while it is being worked out."""
    return address.startswith("/compare") and '<main id="main" data-live' in response.text


def time_load(browser, url):
    """Until the page has loaded and Chromium has drawn it."""
    with browser.new_context() as context:
        page = context.new_page()
        started = time.perf_counter()
        page.goto(url)
        page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        return time.perf_counter() - started


def prepare(url, home, trials):
    """Fill the store unless that was done before. Gives its ids, and one of its cases."""
    with closing(open_store(url)) as database:
        if not (home / _IDS_FILE).exists():
            (home / _IDS_FILE).write_text(
                json.dumps(viewer_store.fill(database, trials) | {"trials": trials})
            )
        ids = json.loads((home / _IDS_FILE).read_text())
        with database.write() as conn:
            conn.execute(delete(comparisons))  # So that the first request has to work it out.
            return ids, cases.ids(conn, experiments.get(conn, ids["candidate"]).key, 1, 1)[1]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=150_000, help="of each large experiment")
    store = parser.add_mutually_exclusive_group()
    store.add_argument("--postgres", action="store_true", help="on a throwaway PostgreSQL, not on SQLite")
    store.add_argument("--home", type=Path, help="keep the filled SQLite store here, and reuse it")
    args = parser.parse_args(argv)
    if args.home and any(args.home.glob("*")) and not (args.home / _IDS_FILE).exists():
        parser.error(f"{args.home} is not empty, and this benchmark did not fill it.")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        home = (args.home or folder).resolve()
        home.mkdir(parents=True, exist_ok=True)
        url = Settings(home=home).store_url
        if args.postgres:
            url = stack.enter_context(Postgres(folder / "postgres")).url()
        ids, case_id = prepare(url, home, args.trials)
        server = stack.enter_context(Serve(folder / "serve", env={"EVALFLEET_DATABASE_URL": url}))
        client = stack.enter_context(httpx.Client(base_url=server.url, trust_env=False, timeout=120))
        pages = addresses(ids, case_id)
        print(f"{ids['trials']:,} trials an experiment, on {'PostgreSQL' if args.postgres else 'SQLite'}.\n")
        print("| Page | First, s | Slowest, s | Whole after, s | Repeated, s | Size, kB |")
        print("|---|--:|--:|--:|--:|--:|")
        for name, address in pages.items():
            first_s, slowest_s, whole_s, repeated_s, size_bytes = time_page(client, address)
            whole = f"{whole_s:.1f}" if whole_s else "first"
            row = f"{first_s:.2f} | {slowest_s:.2f} | {whole} | {repeated_s:.2f} | {size_bytes / 1000:,.0f}"
            print(f"| {name} | {row} |", flush=True)
        print("\n| In Chromium | Loaded and drawn, s |\n|---|--:|")
        with chromium() as browser:
            for name in ("Trial of 3,000 spans", "Trial with a 5 MB output"):
                print(f"| {name} | {time_load(browser, server.url + pages[name]):.2f} |")


if __name__ == "__main__":
    main()
