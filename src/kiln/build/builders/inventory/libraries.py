"""Other projects' shared libraries and programs, which wheels carry as files and seldom name."""

import re
from dataclasses import dataclass

from kiln.build.builders.inventory.licences import NVIDIA

_GCC = "GPL-3.0-or-later WITH GCC-exception-3.1"
_GCC_SOURCE = "https://gcc.gnu.org/releases.html"
_SONAME = r"\.so\.(\d+\.\d+\.\d+[.\d]*)$"


@dataclass(frozen=True)
class Library:
    name: str
    files: str  # a pattern for a file's name, up to its first dot or hyphen
    licence: str
    cpe: str = ""  # vendor:product
    # A file's version is what a wheel's own SBOM says of `known_as`, or else what one of these patterns
    # finds in its bytes or its name, put into `version`.
    known_as: str = ""
    in_bytes: bytes = b""
    in_name: str = ""
    version: str = "{}"
    source: str = ""


# fmt: off
_LIBRARIES = (
    Library("aom", "libaom", "BSD-2-Clause", "aomedia:aomedia", in_name=_SONAME),
    Library("brotli", "libbrotli.*", "MIT", "google:brotli", in_name=_SONAME),
    Library("cuda-cudart", "libcudart", NVIDIA, in_name=_SONAME),
    Library("cuda-cupti", "libcupti", NVIDIA, in_name=_SONAME),
    Library("cuda-tools", "cuobjdump|nvdisasm|ptxas", NVIDIA, "nvidia:cuda_toolkit",
            in_bytes=rb"Cuda compilation tools, release [\d.]+, V([\d.]+)"),
    Library("dav1d", "libdav1d", "BSD-2-Clause", "videolan:dav1d"),
    Library("ffmpeg", "libav(codec|device|filter|format|util)|libsw(resample|scale)", "LGPL-2.1-or-later",
            "ffmpeg:ffmpeg", in_bytes=rb"FFmpeg version n?(\d[\d.]*)", source="https://ffmpeg.org/releases/"),
    Library("freetype", "libfreetype", "FTL", "freetype:freetype", "FreeType"),
    Library("harfbuzz", "libharfbuzz", "MIT", "harfbuzz_project:harfbuzz", "HarfBuzz"),
    Library("lcms2", "liblcms2", "MIT", "littlecms:little_cms", "Little CMS 2"),
    Library("libavif", "libavif", "BSD-2-Clause", "aomedia:libavif", "libavif",
            in_name=r"\.so\.16\.(\d+\.\d+)$", version="1.{}"),
    Library("libgfortran", "libgfortran", _GCC, "gnu:gcc", "libgfortran", source=_GCC_SOURCE),
    Library("libgomp", "libgomp", _GCC, "gnu:gcc", "libgomp", source=_GCC_SOURCE),
    Library("libjpeg-turbo", "libjpeg", "IJG AND BSD-3-Clause", "libjpeg-turbo:libjpeg-turbo",
            in_bytes=rb"libjpeg-turbo version ([\d.]+)"),
    Library("libpng", "libpng16", "libpng-2.0", "libpng:libpng", in_bytes=rb"libpng version (\d[\d.]+)"),
    Library("libquadmath", "libquadmath", "LGPL-2.1-or-later", "gnu:gcc", "libquadmath", source=_GCC_SOURCE),
    Library("libsodium", "libsodium", "ISC", "libsodium_project:libsodium", in_bytes=rb"\0(1\.0\.\d+)\0"),
    Library("libtiff", "libtiff", "libtiff", "libtiff:libtiff", in_bytes=rb"LIBTIFF, Version ([\d.]+)"),
    Library("libvpx", "libvpx", "BSD-3-Clause", "webmproject:libvpx", in_bytes=rb"Decoder v(\d[\d.]+)"),
    Library("libwebp", "libwebp.*|libsharpyuv", "BSD-3-Clause", "webmproject:libwebp", "libwebp",
            in_name=r"^libwebp-.*\.so\.7\.2\.(\d+)$", version="1.6.{}"),
    Library("libxau", "libXau", "MIT-open-group", "x.org:libxau", "libXau"),
    Library("libxcb", "libxcb", "X11", "x.org:libxcb", "libxcb"),
    Library("libzmq", "libzmq", "MPL-2.0", "zeromq:libzmq", in_name=r"\.so\.5\.2\.(\d+)$", version="4.3.{}",
            source="https://github.com/zeromq/libzmq"),
    Library("nvjpeg", "libnvjpeg", NVIDIA, "nvidia:nvjpeg", in_name=_SONAME),
    Library("openblas", "lib(scipy_)?openblas.*", "BSD-3-Clause", "openblas_project:openblas",
            "openblas-threads", in_bytes=rb"OpenBLAS (\d+\.\d+\.\d+)"),
    Library("openjpeg", "libopenjp2", "BSD-2-Clause", "uclouvain:openjpeg", "OpenJPEG", in_name=_SONAME),
    Library("protobuf", "protoc", "BSD-3-Clause", "google:protobuf", in_name=r"-(\d+\.\d+\.\d+)"),
    Library("xz", "liblzma", "0BSD", "tukaani:xz", in_name=_SONAME),
    Library("yajl", "libyajl", "ISC", "yajl_project:yajl", in_name=_SONAME),
    Library("zlib", "libz", "Zlib", "zlib:zlib", in_bytes=rb"\0(1\.\d\.\d+(?:\.\d+)?)\0"),
    Library("zstd", "libzstd", "BSD-3-Clause", "facebook:zstandard", in_name=_SONAME),
)
# fmt: on


def find(path: str) -> Library | None:
    """What a wheel's file is a copy of. auditwheel puts all that it copies into a folder `NAME.libs`."""
    folder, _, file = path.rpartition("/")
    if not (re.search(r"\.so(\.|$)", file) or folder.endswith("/bin")):
        return None
    stem = re.split(r"[.-]", file)[0]
    unlisted = Library(stem, stem, "", known_as=stem) if folder.endswith(".libs") else None
    return next((library for library in _LIBRARIES if re.fullmatch(library.files, stem)), unlisted)
