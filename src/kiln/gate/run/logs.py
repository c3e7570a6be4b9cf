"""A server's log under a plan: which lines fail a gate, and which may hold a user's prompt."""

import re
from collections.abc import Iterator

from kiln.formats import server_log
from kiln.formats.server_log import HEADER, PROCESS, lines
from kiln.gate.plan.model import Startup

# What a line may say, after its header, and still be known to hold nothing of a request.
_HARMLESS = re.compile(
    rf"{PROCESS}(?:"
    r"(?:Engine \d+: Avg prompt throughput|SpecDecoding metrics): [\w .,:%/-]+"
    r'|INFO: +[\w.:]+ - "(?:GET|POST) /[\w/]* HTTP/1\.[01]" \d+ [\w ]+'
    r"|Traceback \(most recent call last\):"
    r'| *File "[\w/.-]*/(?:vllm|torch|triton|flashinfer|kiln_kernels)/[\w/]+\.py", line \d+, in [\w<>]+'
    r")"
)
_WITHHELD = "[withheld]"


def faults(log: str, plan: Startup, *, private: bool = False) -> list[str]:
    """The lines that tell of a fallback, a crash or wrong scales, or that the plan forbids.

    `log` is as the server wrote it. If it is `private`, each line is given as `withhold` would keep it.
    """
    found = ((line, _fault(line, plan)) for line in lines(log))
    return [_withheld(line, fault) if private else line for line, fault in found if fault]


def kept_faults(log: str, plan: Startup, version: int) -> Iterator[str]:
    """As `faults`, in a log that evidence of this version holds. Its withheld lines were judged before."""
    for line in lines(log):
        if version == 1:
            patterns = (server_log.FALLBACK, server_log.CRASH, *plan.forbid)
            if any(re.search(pattern, line) for pattern in patterns) and not _allowed(line, plan):
                yield line
        elif not line.startswith(_WITHHELD, _header_end(line)) and _fault(line, plan):
            yield line


def withhold(log: str, plan: Startup) -> str:
    """A log with everything removed that could have come from a request.

    vLLM quotes requests in many places (request logging, validation errors, the tool parser), so
    this keeps what is known to be harmless. Of other lines it keeps the header and the kind of fault.
    """
    return "".join(f"{_withheld(line, _fault(line, plan))}\n" for line in lines(log))


def _withheld(line: str, fault: str | None) -> str:
    cut = _header_end(line)
    if _HARMLESS.fullmatch(line, cut):
        return line
    return f"{line[:cut]}{_WITHHELD}{f' {fault}' if fault else ''}"


def _fault(line: str, plan: Startup) -> str | None:
    """The kind of fault, in words that are kiln's or the plan's and never the line's own."""
    if server_log.quotes_a_request(line):
        return None
    forbidden = (f"matches {each!r} of startup.forbid" for each in plan.forbid if re.search(each, line))
    fault = server_log.fault_in(line) or next(forbidden, None)
    return fault if fault and not _allowed(line, plan) else None


def _allowed(line: str, plan: Startup) -> bool:
    return any(re.search(pattern, line) for pattern in plan.allow)


def _header_end(line: str) -> int:
    header = HEADER.match(line)
    return header.end() if header else 0
