"""The names under which the National Vulnerability Database knows the image's system packages.

Scanners have no advisories for conda-forge, so without these they pass over glibc, OpenSSL and Python.
"""

import re

# conda-forge's packages, by the `vendor:product` names of what they hold.
_PRODUCTS = {
    "bzip:bzip2": "bzip2",
    "c-ares:c-ares c-ares_project:c-ares": "c-ares",
    "facebook:zstandard": "zstd",
    "gmplib:gmp": "gmp",
    "gnu:bash": "bash",
    "gnu:binutils": "binutils_impl_linux-64 ld_impl_linux-64",
    "gnu:coreutils": "coreutils",
    "gnu:diffutils": "diffutils",
    "gnu:findutils": "findutils",
    "gnu:gawk": "gawk",
    "gnu:gcc": "gcc_impl_linux-64 gxx_impl_linux-64 libgcc libgomp libsanitizer libstdcxx",
    "gnu:gettext": "libasprintf libgettextpo",
    "gnu:glibc": "sysroot_linux-64",
    "gnu:grep": "grep",
    "gnu:gzip": "gzip",
    "gnu:libiconv": "libiconv",
    "gnu:ncurses invisible-island:ncurses": "ncurses",
    "gnu:readline": "readline",
    "gnu:sed": "sed",
    "gnu:tar": "tar",
    "greenwoodsoftware:less gnu:less": "less",
    "haxx:curl": "curl",
    "haxx:libcurl haxx:curl": "libcurl",
    "kernel:util-linux": "libuuid util-linux",
    "libexpat_project:libexpat": "libexpat",
    "libffi_project:libffi": "libffi",
    "libssh2:libssh2": "libssh2",
    "mit:kerberos_5": "krb5",
    "mpfr:gnu_mpfr": "mpfr",
    "nghttp2:nghttp2": "libnghttp2",
    "nvidia:cuda_toolkit": "cuda-cuobjdump cuda-nvdisasm",
    "openssl:openssl": "openssl",
    "pcre:pcre2": "pcre2",
    "procps-ng_project:procps-ng procps_project:procps": "procps-ng",
    "pypa:pip": "pip",
    "python:python": "libpython python",
    "python:setuptools": "setuptools",
    "sqlite:sqlite": "libsqlite",
    "tukaani:xz": "liblzma",
    "wheel_project:wheel": "wheel",
    "zlib:zlib": "libzlib",
}
_BY_PACKAGE = {
    package: names.split() for names, packages in _PRODUCTS.items() for package in packages.split()
}

# These hold only links, headers or data. The kernel's advisories, for one, do not concern its headers.
_NO_CODE = re.compile(
    r"_openmp_mutex|binutils|ca-certificates|conda-gcc-specs|cuda-version|gcc|gxx|kernel-headers_.*"
    r"|libgcc-ng|python_abi|tzdata|.*-(dev|devel)_linux-64"
)


def _escaped(text: str) -> str:
    return re.sub(r"([^\w.-])", r"\\\1", text.lower())


def name(product: str, version: str) -> str:
    return f"cpe:2.3:a:{product}:{_escaped(version)}:*:*:*:*:*:*:*"


def names(package: str, version: str) -> list[str]:
    """CPE 2.3 names. A package that is not listed above is given its own name, from any vendor."""
    if _NO_CODE.fullmatch(package):
        return []
    products = _BY_PACKAGE.get(package, [f"*:{_escaped(package)}"])
    return [name(product, version) for product in products]
