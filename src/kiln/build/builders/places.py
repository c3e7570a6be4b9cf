"""Where things lie in the image."""

import sys

# The seed and the image have the same Python, which is also why the seed can compile the image's bytecode.
PYTHON = "python{}.{}".format(*sys.version_info)
STANDARD_LIBRARY = f"usr/lib/{PYTHON}"
SITE_PACKAGES = f"{STANDARD_LIBRARY}/site-packages"
