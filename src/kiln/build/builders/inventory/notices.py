"""One text with each package's licence, and where the source of each copyleft package is."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from kiln.build.builders.inventory import licences
from kiln.build.builders.inventory.package import Package

_HEAD = """\
Third-party notices

Part 1 says where the source of each copyleft package is. Part 2 lists every package with its licence.
Part 3 holds the licence texts, each once.

kiln's own code and kernels have no licence stated. kiln changes some of vLLM's files, and
/etc/kiln/profile.json names its patches. NVIDIA's packages are under NVIDIA's own terms, which limit
how they may be passed on.
"""
# These read the same for every package, so one that ships no copy can be given another's.
_STANDARD = {
    "Apache-2.0": r"Apache License\s+Version 2\.0",
    "GPL-2.0": r"GNU GENERAL PUBLIC LICENSE\s+Version 2,",
    "GPL-3.0": r"GNU GENERAL PUBLIC LICENSE\s+Version 3,",
    "LGPL-2.1": r"GNU LESSER GENERAL PUBLIC LICENSE\s+Version 2\.1,",
    "LGPL-3.0": r"GNU LESSER GENERAL PUBLIC LICENSE\s+Version 3,",
    "MPL-2.0": r"Mozilla Public License,? [Vv]ersion 2\.0\s+=",
}


def _title(package: Package) -> str:
    return f"{package.name} {package.version} ({package.kind}): {package.licence or 'no licence stated'}"


def _heading(text: str) -> str:
    return f"\n{'=' * 100}\n{text}\n{'=' * 100}\n"


def _lines(packages: Sequence[Package]) -> Iterator[str]:
    copies = Counter(text.strip() for package in packages for text in package.texts.values())
    numbers = {text: number for number, text in enumerate(copies, 1)}
    standard = {
        name: number
        for name, title in _STANDARD.items()
        if (
            number := next((numbers[text] for text, _ in copies.most_common() if re.match(title, text)), None)
        )
    }
    names = {package.purl: package.name for package in packages}

    yield _HEAD + _heading("1. The source of copyleft packages")
    for package in packages:
        if licences.is_copyleft(package.licence):
            yield _title(package)
            yield from (
                f"    {place}" for place in package.source or [f"the source release of {package.purl}"]
            )

    yield _heading("2. Packages")
    for package in packages:
        yield _title(package)
        yield f"    supplied by {package.supplier}"
        if package.inside:
            yield f"    bundled in {', '.join(names[purl] for purl in package.inside)}, whose texts apply too"
        yield from (f"    text {numbers[text.strip()]}: {file}" for file, text in package.texts.items())
        if not package.texts:
            yield "    ships no licence text of its own"
        for name, number in standard.items():
            has_it = any(re.search(_STANDARD[name], text) for text in package.texts.values())
            if re.search(rf"\b{re.escape(name)}", package.licence) and not has_it:
                yield f"    text {number}: the standard text of {name}"

    yield _heading("3. Licence texts")
    for text, number in numbers.items():
        yield f"{f' text {number} ':-^100}\n\n{text}\n"


def text(packages: Sequence[Package]) -> str:
    return "\n".join(_lines(packages))
