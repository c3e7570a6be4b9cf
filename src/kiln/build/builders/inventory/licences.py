"""What packages say of their licences, as SPDX expressions."""

import re

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

NVIDIA = "LicenseRef-NVIDIA-Proprietary"
FILE_NAME = re.compile(r"(?i)(licen[cs]es?|copying|notices?|eula)([._-].*)?(?<!\.py)(?<!\.pyc)")

# Other ways to write one licence, PyPI's classifiers among them.
_SPELLINGS = {
    "Apache 2.0": "Apache-2.0",
    "Apache 2.0 License": "Apache-2.0",
    "Apache Software License": "Apache-2.0",
    "ISC License": "ISC",
    "LGPL-2.0-or-later AND LGPL-2.0-or-later WITH exceptions AND GPL-2.0-or-later": (
        "LGPL-2.0-or-later AND LicenseRef-LGPL-with-exceptions AND GPL-2.0-or-later"
    ),
    "MIT License": "MIT",
    "NVIDIA Proprietary Software": NVIDIA,
}

# Packages whose metadata names no licence, or only a family such as "BSD".
_UNSTATED = {
    "Apache-2.0": "cachecontrol distro instanttensor msgpack openssl oss-harmony quack-kernels requests",
    "Apache-2.0 OR BSD-2-Clause": "packaging",
    "BSD-2-Clause": "numba pygments torchaudio",
    "BSD-3-Clause": "idna jinja2 mpmath numpy nvidia-ml-py sympy torchcodec torchvision",
    "ISC": "resolvelib",
    "LGPL-3.0-only": "autocommand",
    "MIT": "platformdirs pyproject-hooks rich setuptools tomli tomli-w truststore urllib3",
    "MPL-2.0": "certifi",
    "PSF-2.0": "distlib",
    NVIDIA: "cuda-toolkit nvidia-cutlass-dsl nvidia-cutlass-dsl-libs-base nvidia-cutlass-dsl-libs-core"
    " nvidia-cutlass-dsl-libs-cu12 nvidia-cutlass-dsl-libs-cu13",
}
_BY_PACKAGE = {name: licence for licence, names in _UNSTATED.items() for name in names.split()}


def expression(name: str, *stated: str) -> str:
    """The first statement that SPDX can express. Terms of a package's own become a `LicenseRef-`."""
    lines = [text.strip().partition("\n")[0].strip() for text in stated]
    for line in lines:
        try:
            # Older crates write "MIT/Apache-2.0".
            return canonicalize_license_expression(_SPELLINGS.get(line, line.replace("/", " OR ")))
        except InvalidLicenseExpression:
            continue
    if name in _BY_PACKAGE:
        return _BY_PACKAGE[name]
    own = next((re.sub(r"[^A-Za-z0-9.]+", "-", line).strip("-") for line in lines if line), "")
    return own and f"LicenseRef-{own}"


def is_copyleft(licence: str) -> bool:
    """Whether any of the licences named asks a distributor to make the source available."""
    return bool(re.search(r"\b([AL]?GPL|MPL|EPL|CDDL|EUPL)", licence))
