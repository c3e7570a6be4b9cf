"""The traces' lengths, and a short sample of them that is like the whole."""

import json
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from itertools import accumulate
from statistics import fmean, median
from typing import NamedTuple

from kiln.errors import KilnError

# A longer pause is a person's, and would leave the server with fewer agents for the rest of a run.
LONGEST_PAUSE_S = 60
# This leaves room in a context of 196,608 for a tokenizer that makes the text a little longer.
LONGEST_TURN = 180_000
LONG_RESULT = 3072
REPLY_TOKENS = 2500
_SWAPS = 1500


class Turn(NamedTuple):
    prompt: int
    shared: int  # with this agent's last prompt, in whole blocks of 64
    reply: int
    pause_s: float
    rewrites: bool  # the client has dropped or edited the history after `shared`

    @property
    def new(self) -> int:
        return self.prompt - self.shared

    def scaled(self, scale: float) -> "Turn":
        prompt, shared, reply = (math.ceil(scale * count) for count in (self.prompt, self.shared, self.reply))
        return self._replace(prompt=prompt, shared=shared, reply=reply)


@dataclass(frozen=True)
class Agent:
    past: list[Turn]  # these only make its history
    turns: list[Turn]

    @property
    def tokens(self) -> int:
        """No fewer than all that its turns put into the cache."""
        return self.past[-1].prompt + sum(turn.new + turn.reply for turn in self.turns)


def traces() -> list[list[Turn]]:
    found = []
    for rows in json.loads(resources.files(__package__).joinpath("lengths.json").read_bytes())["agents"]:
        before = [0, *(row[0] for row in rows)]
        found.append(
            [
                Turn(prompt, shared, reply, min(pause, LONGEST_PAUSE_S), rewrites=shared < last - 128)
                for (prompt, shared, reply, pause), last in zip(rows, before, strict=False)
            ]
        )
    return found


def statistics(turns: Sequence[Turn]) -> dict[str, float]:
    new = [turn.new for turn in turns]
    return {
        "median prompt": median(turn.prompt for turn in turns),
        "mean prompt": fmean(turn.prompt for turn in turns),
        "median new": median(new),
        "mean new": fmean(new),
        "mean new in long results": fmean(count * (count > LONG_RESULT) for count in new),
        "mean reply": fmean(turn.reply for turn in turns),
        "mean pause": fmean(turn.pause_s for turn in turns),
    }


def sample(agents: int, reply_tokens: int = REPLY_TOKENS, scale: float = 1) -> list[Agent]:
    """A stretch from each of so many traces, in which an agent writes about `reply_tokens`.

    So the agents end at about the same time. A few turns hold most of the new tokens, so a random draw is far
    from the whole: stretches are swapped while that brings it nearer. `scale` then shortens every length.
    """
    whole = traces()
    choices = [found for trace in whole if (found := list(_stretches(trace, reply_tokens)))]
    if agents > len(choices):
        raise KilnError(f"only {len(choices)} traces write {reply_tokens:,} tokens, which is not {agents}")
    wanted, draw = statistics([turn for trace in whole for turn in trace[1:]]), random.Random(0)

    def distance(chosen: dict[int, Agent]) -> float:
        found = statistics([turn for agent in chosen.values() for turn in agent.turns])
        return sum((found[name] / value - 1) ** 2 for name, value in wanted.items())

    chosen = {trace: draw.choice(choices[trace]) for trace in draw.sample(range(len(choices)), agents)}
    for _ in range(_SWAPS):
        other, trace = dict(chosen), draw.randrange(len(choices))
        del other[trace if trace in other else draw.choice(list(other))]
        chosen = min(chosen, other | {trace: draw.choice(choices[trace])}, key=distance)
    return [
        Agent(*([turn.scaled(scale) for turn in turns] for turns in (agent.past, agent.turns)))
        for agent in chosen.values()
    ]


def _stretches(trace: list[Turn], reply_tokens: int) -> Iterator[Agent]:
    for start in range(1, len(trace)):
        for end, written in enumerate(accumulate(turn.reply for turn in trace[start:]), start + 1):
            if written >= 0.9 * reply_tokens:
                longest = max(turn.prompt + turn.reply for turn in trace[start - 1 : end])
                if written <= 1.1 * reply_tokens and longest <= LONGEST_TURN:
                    yield Agent(trace[:start], trace[start:end])
                break
