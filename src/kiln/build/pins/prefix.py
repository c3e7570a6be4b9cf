"""Install conda packages from local files. Builders and the host both use this."""

import asyncio
import tempfile
from collections.abc import Sequence
from pathlib import Path

import rattler

from kiln.errors import KilnError


def install(files: Sequence[Path], folder: Path, runs_at: Path) -> list[rattler.RepoDataRecord]:
    """Unpack into `folder`, with embedded paths rewritten for the place where the files will run."""

    async def run(scratch: Path) -> list[rattler.RepoDataRecord]:
        records = [await rattler.RepoDataRecord.from_package_archive(file) for file in files]
        await rattler.install(
            records,
            folder,
            cache_dir=scratch,
            execute_link_scripts=False,
            show_progress=False,
            # Nothing is downloaded, but the default client panics in a sandbox that has no CA roots.
            client=rattler.Client.from_config(rattler.Config.from_toml("tls-no-verify = true")),
            alternative_target_prefix=runs_at,
        )
        return records

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        try:
            return asyncio.run(run(Path(scratch)))
        except Exception as error:  # rattler's errors share no narrower base
            raise KilnError(f"cannot install conda packages into {folder}: {error}") from None
