"""The agent loop: agents with long cached histories, each of which adds a tool's result and writes a reply.

`fill` puts the histories in the server's cache, `run` times the turns and returns raw data, and `summary`
reads only that data. The work is fixed by the workload alone, whatever the model writes.
"""

from kiln.gate.measure.agent_loop.driver import Run, fill, run
from kiln.gate.measure.agent_loop.figures import Summary, summary
from kiln.gate.measure.agent_loop.workload import Workload

__all__ = ["Run", "Summary", "Workload", "fill", "run", "summary"]
