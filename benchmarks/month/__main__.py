"""Fill a store with a month of nightly runs, through the real commands, against a scripted model.

python -m benchmarks.month FOLDER [--database-url URL]
cd FOLDER/project && evalfleet view

`support` runs every night. Its warehouse is down on night 9, which is retried. A change of its prompt on night 13 is
accepted, and one on night 26 breaks its fifth score for good. It also has a smoke run, a rescore and a reused run.
`triage` runs every third night, and once stops early. Every tenth night a suite sweeps it and `delivery` over four
models, and on the last the smallest has got worse at `delivery`.
"""

import argparse
from pathlib import Path

from benchmarks.month.nights import fill


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a new folder, for the project and its store")
    parser.add_argument("--database-url", help="an empty PostgreSQL database to fill, in place of SQLite")
    args = parser.parse_args()
    if (args.folder / "project").exists():
        parser.error(f"{args.folder} already has a project.")
    for name, run in fill(args.folder.resolve(), database_url=args.database_url).items():
        print(f"{name:12} {run['id']}  exit {run['exit']}")


if __name__ == "__main__":
    main()
