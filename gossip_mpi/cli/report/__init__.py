"""Turn the logs of gm.RunLog into one HTML page.

It names a slow rank or link, and says how much of the exchange was hidden behind computation.
It also reads the logs of a run that crashed or is still going.
"""

import argparse
from pathlib import Path

from gossip_mpi._run_log import log_format
from gossip_mpi.cli.report import _diagnosis, _page, _summary
from gossip_mpi.errors import GossipError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR", help="where gm.RunLog wrote")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: DIR/report.html")


def main(arguments: argparse.Namespace) -> int:
    out = arguments.out or arguments.directory / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise GossipError(f"--out is {out}; give a file name that ends in .html")
    try:
        run = _summary.Run(log_format.read(arguments.directory))
        findings = _diagnosis.findings(run)
        print("\n".join(findings))
        title = f"Run {arguments.directory.resolve().name}"
        out.write_text(_page.page(title, run, findings), encoding="utf-8", errors="replace")
    except OSError as error:
        raise GossipError(f"{error.filename}: {error.strerror}") from None
    print(f"Wrote {out}")
    return 0
