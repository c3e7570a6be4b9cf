"""Where an image holds its third-party notices."""

LAYER = "inventory"
NOTICES = "usr/share/doc/kiln/NOTICES.txt"
