"""The command line. Each public module of this package is one command: see `_parser`."""

import errno
import io
import os
import sys
from collections.abc import Sequence

from kiln.cli._parser import parse
from kiln.errors import KilnError
from kiln.system.progress import say


def _command_first(argv: list[str]) -> list[str]:
    """Read `kiln --ledger PATH status` as `kiln status --ledger PATH`."""
    first = argv[0] if argv else ""
    skip = 2 if first == "--ledger" else 1 if first.startswith("--ledger=") else 0
    return argv[skip : skip + 1] + argv[:skip] + argv[skip + 1 :]


def _describe(error: OSError) -> str:
    place = f"{error.filename}: " if error.filename else ""
    mend = "; free some space and run the command again" if error.errno == errno.ENOSPC else ""
    return f"{place}{error.strerror or error}{mend}"


def main(argv: Sequence[str] | None = None) -> int:
    words = _command_first(list(sys.argv[1:] if argv is None else argv))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a manifest is UTF-8, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        args = parse(words)
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except KilnError as error:
        say(str(error))
        return error.status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the exit flush fails again
        return 1
    except OSError as error:
        say(_describe(error))
        return 1
    except KeyboardInterrupt:
        print("\nkiln: interrupted; run the command again to carry on", file=sys.stderr)
        return 1
