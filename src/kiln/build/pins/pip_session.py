"""pip's own connection, as a program: one JSON question a line in, one answer a line out.

It brings a site's indexes, proxy, certificates and credentials, and pip has no public way to lend it.
So this file, and no other, uses pip's private names. It runs only with the pip that nix/locks/host pins,
in kiln's own environment, and imports nothing of kiln's.
"""

import json
import logging
import signal
import sys
from typing import Any, cast

from pip._internal.cli.index_command import IndexGroupCommand
from pip._internal.commands import create_command
from pip._internal.exceptions import DiagnosticPipError
from pip._internal.index.collector import IndexContent, parse_links
from pip._internal.models.link import Link
from pip._internal.network.download import Downloader


class Session:
    def __init__(self) -> None:
        logging.getLogger("pip").setLevel(logging.CRITICAL)  # failures are reported once, by the caller
        command = cast(IndexGroupCommand, create_command("download"))
        self.options, _ = command.parse_args(["--no-cache-dir", "--no-input"])
        self.session = command._build_session(self.options)

    def settings(self) -> dict[str, Any]:
        options = self.options
        return {
            "urls": list(dict.fromkeys([options.index_url, *options.extra_index_urls])),
            "proxy": options.proxy,
            "cert": options.cert,
            "client_cert": options.client_cert,
            "trusted_hosts": options.trusted_hosts,
            "keyring": options.keyring_provider in ("import", "subprocess"),
        }

    def listing(self, url: str) -> list[dict[str, Any]]:
        accept = "application/vnd.pypi.simple.v1+json, text/html;q=0.1"
        response = self.session.get(url, headers={"Accept": accept})
        if response.status_code == 404:
            return []
        response.raise_for_status()
        kind = response.headers.get("Content-Type", "text/html")
        page = IndexContent(response.content, kind, None, response.url, cache_link_parsing=False)
        return [
            {
                "file": link.filename,
                "url": link.url,
                "sha256": link.hash if link.hash_name == "sha256" else None,
                "uploaded": link.upload_time.timestamp() if link.upload_time else None,
                "yanked": link.is_yanked,
            }
            for link in parse_links(page)
        ]

    def download(self, url: str, folder: str) -> str:
        saved, _ = Downloader(self.session, progress_bar="off")(Link(url), folder)
        return saved


def _reason(error: BaseException) -> str:
    if isinstance(error, DiagnosticPipError):
        return ": ".join(str(part) for part in (error.message, error.context) if part)
    return "a value in pip's configuration is wrong" if isinstance(error, SystemExit) else str(error)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.prefix = sys.argv[1]  # where pip looks for the pip.conf of the environment that kiln is installed in
    answers, sys.stdout = sys.stdout, sys.stderr
    session = None
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            session = session or Session()
            reply = {"answer": getattr(session, name)(*arguments)}
        except (Exception, SystemExit) as error:  # pip, requests and urllib3 share no narrower base
            reply = {"error": _reason(error), "errno": getattr(error, "errno", None)}
        print(json.dumps(reply), file=answers, flush=True)


if __name__ == "__main__":
    main()
