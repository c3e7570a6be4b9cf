"""conda-forge packages: solving and downloading, through rattler."""

import asyncio
import os
import re
from collections.abc import Collection, Sequence
from datetime import datetime
from pathlib import Path
from urllib.parse import urlsplit

import rattler
from rattler.package_streaming import download_to_path

from kiln.build.pins.lockfile import Pin
from kiln.build.pins.pypi import redacted
from kiln.errors import KilnError

_PLATFORMS = [rattler.Subdir("linux-64"), rattler.Subdir("noarch")]
_MEND = "check the network, and the mirror and proxy settings that docs/build/pins.md lists"


def _client() -> rattler.Client:
    return rattler.Client.from_config(rattler.Config.load_from_default_locations("kiln"))


def _channel() -> rattler.Channel:
    alias = os.environ.get("CONDA_CHANNEL_ALIAS")
    if alias and urlsplit(alias).scheme not in ("http", "https", "file"):
        raise KilnError("CONDA_CHANNEL_ALIAS must be an http, https or file URL")
    config = rattler.ChannelConfig(alias.rstrip("/") + "/") if alias else rattler.ChannelConfig()
    return rattler.Channel("conda-forge", config)


async def _records(gateway: rattler.Gateway, pins: Sequence[Pin]) -> list[rattler.RepoDataRecord]:
    files = {pin.file for pin in pins}
    found = await gateway.query([_channel()], _PLATFORMS, [pin.name for pin in pins], recursive=False)
    return [record for records in found for record in records if record.file_name in files]


def is_newer(one: Pin, other: Pin) -> bool:
    """By version, and then by build number, which ends a build's name."""

    def age(pin: Pin) -> tuple[rattler.Version, int]:
        number = re.search(r"_(\d+)(?:_[a-z]+)?\.(?:conda|tar\.bz2)$", pin.file)
        return rattler.Version(pin.version), int(number[1]) if number else 0

    return age(one) > age(other)


def solve(
    specs: Sequence[str], glibc: str, as_of: datetime, held: Sequence[Pin] = (), upgrade: Collection[str] = ()
) -> list[Pin]:
    """A pin in `held` moves only if it is forced to, or is named in `upgrade` and has a newer file."""
    bounds = []
    if moving := {pin.name: pin for pin in held if pin.name in upgrade}:
        # Merely letting go of a pin is not enough: the held versions of others could keep it where it is.
        for pin in _solve(specs, glibc, as_of, (), ()):
            if pin.name in moving and is_newer(pin, moving[pin.name]):
                build = re.sub(r"\.(conda|tar\.bz2)$", "", pin.file).rpartition("-")[2]
                bounds.append(f"{pin.name} =={pin.version} {build}")
    return _solve(specs, glibc, as_of, held, bounds)


def _solve(
    specs: Sequence[str], glibc: str, as_of: datetime, held: Sequence[Pin], bounds: Sequence[str]
) -> list[Pin]:
    machine = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in {"__glibc": glibc, "__linux": "5.14", "__unix": "0"}.items()
    ]

    async def solving() -> list[rattler.RepoDataRecord]:
        gateway = rattler.Gateway(client=_client())
        return await rattler.solve(
            [_channel()],
            specs,
            gateway=gateway,
            platforms=_PLATFORMS,
            locked_packages=await _records(gateway, held) if held else [],
            constraints=bounds,
            virtual_packages=machine,
            exclude_newer=as_of,
        )

    try:
        records = asyncio.run(solving())
    except Exception as error:  # rattler's errors share no narrower base
        raise KilnError(redacted(f"cannot resolve {', '.join(specs)} on conda-forge: {error}")) from None
    return [
        Pin(
            "conda",
            r.name.normalized,
            str(r.version),
            r.file_name,
            (r.sha256 or b"").hex(),
            r.size or 0,
            r.subdir,
        )
        for r in records
    ]


def download(pin: Pin, target: Path) -> None:
    url = f"{_channel().base_url.rstrip('/')}/{pin.subdir}/{pin.file}"
    try:
        asyncio.run(download_to_path(_client(), url, target))
    except Exception as error:  # rattler's errors share no narrower base
        mend = "free some disk space" if "No space left" in str(error) else _MEND
        raise KilnError(
            f"{pin.file}: cannot download it from {urlsplit(url).hostname}: {redacted(str(error))}\n{mend}"
        ) from None
