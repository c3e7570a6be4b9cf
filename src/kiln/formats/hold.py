"""How a deploy tells a new server to get ready beside the old one, and to wait for its turn on the GPUs.

The variable names a file. The server waits for as long as that file exists, so one that restarts never waits.
"""

LABEL = "kiln.hold"  # "1" in the config of an image that obeys the variable
VARIABLE = "KILN_HOLD"
READY = ".ready"  # the server adds this to the file's name, and makes that file once it only waits
