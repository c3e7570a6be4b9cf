"""What every way of starting servers offers, and the waiting that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from kiln.deploy.waiting import polling, wait_until
from kiln.errors import KilnError
from kiln.gate.measure.api import Api
from kiln.gate.plan.model import Plan
from kiln.gate.run.shell import Shell
from kiln.gate.side import Side
from kiln.release.weights.listing import Listing
from kiln.system.programs import Finished

QUERY_TIMEOUT_S = 300
TRACES = "/cache/kiln-traces"  # in the server's container
# The profiler does nothing until it is asked to, which is after all that is timed.
PROFILER = (
    '--profiler-config={"profiler":"torch","torch_profiler_dir":"' + TRACES + '","ignore_frontend":true,'
    '"torch_profiler_with_stack":false,"torch_profiler_dump_cuda_time_total":false}'
)


class Launcher(ABC):
    starts_servers = True
    writes_command_line = False  # then vLLM's log need not confirm that its flags arrived
    how_to_show = ""  # what to do about a server that does not show its launch

    def __init__(self, plan: Plan, shell: Shell, baseline: Side, candidates: Sequence[Side]) -> None:
        self.plan, self.shell, self.baseline, self.candidates = plan.server, shell, baseline, candidates
        self.sides = [baseline, *candidates]
        self.runs_jobs = False
        self.stops_production = self.starts_servers and not plan.server.spare
        sites_own = self.starts_servers and any(
            side.serve_flags.get("profiler-config") for side in self.sides
        )
        self.profiles = plan.fixed_work.kernel_time and plan.server.vllm and not sites_own

    def trial_arguments(self, side: Side) -> tuple[str, ...]:
        return (*side.launch.args, PROFILER) if self.profiles else side.launch.args

    def weight_faults(self, listing: Listing) -> list[str] | None:
        """How the weights of the server that is up differ from the list. None if it cannot be asked."""
        return None

    def claims(self) -> list[str]:
        """What no other run on this machine may use meanwhile."""
        urls = (urlsplit(self.url(side)) for side in self.sides)
        local = (None, "localhost", "127.0.0.1", "::1", "0.0.0.0")
        return sorted(
            {
                f"{'localhost' if url.hostname in local else url.hostname}:{url.port or url.scheme}"
                for url in urls
            }
        )

    def url(self, side: Side) -> str:
        return self.plan.url.rstrip("/")

    def bench_command(self) -> list[str]:
        """One load generator for every side, so that it cannot be the difference between them."""
        return self.plan.bench or ["vllm", "bench", "serve"]

    def tokenizer(self) -> str:
        """Empty: wherever the server says that its model is."""
        return self.plan.tokenizer

    def look(self) -> None:  # noqa: B027 (most have nothing to do)
        """Find out what runs, and change nothing."""

    def prepare(self) -> None:  # noqa: B027 (most have nothing to do)
        """Whatever can be done, or can go wrong, while the pinned release still serves."""

    @abstractmethod
    def run_job(self, side: Side, command: Sequence[str]) -> Finished:
        """Run a command in the side's image, with its GPUs. Only if it `runs_jobs`, and no server is up."""

    @abstractmethod
    def start(self, side: Side) -> None:
        """Begin to start the side, without waiting for its model to load. It may raise ServerFailure."""

    @abstractmethod
    def stop(self) -> None:
        """Stop whichever server is up, be it a side on trial or the pinned release."""

    @abstractmethod
    def identify(self, side: Side, *, record: bool = True) -> list[str] | None:
        """The digests of what is running in the side's place; None if nothing is; empty if it is too soon."""

    @abstractmethod
    def describe(self, side: Side) -> str:
        """All that is known of how the side's server was started: its command line, variables and weights."""

    @abstractmethod
    def fetch_traces(self, side: Side, folder: Path) -> None:
        """Copy what the server's profiler wrote."""

    @abstractmethod
    def logs(self, side: Side) -> Finished:
        """The whole log of the side's server, also after it has died."""

    @abstractmethod
    def restore(self, pinned: Side) -> None:
        """Leave the pinned release serving, from any state."""

    def wait_until_healthy(self, url: str, alive: Callable[[], bool]) -> None:
        wait_until(lambda: Api(url).health() == 200, alive, self.plan.start_timeout_s, f"{url}/health")

    def wait_until_silent(self) -> None:
        """A server that outlived `stop` would be measured in the next side's name."""
        url = self.url(self.baseline)
        for _ in polling(min(self.plan.start_timeout_s, QUERY_TIMEOUT_S)):
            if Api(url).health() != 200:
                return
        raise KilnError(f"a server still answers at {url} after the stop; end it, or change server.url")
