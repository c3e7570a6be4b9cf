"""What each agent sends, turn by turn."""

import math
import random
from dataclasses import dataclass

from kiln.errors import KilnError

# Ordinary tokens in the small GLM's vocabulary and in the real one.
TOKEN_IDS = range(1000, 38000)


@dataclass(frozen=True)
class Turn:
    result: list[int]  # joins the prompt, and stays there
    output_tokens: int


@dataclass(frozen=True)
class Agent:
    history: list[int]
    turns: list[Turn]


@dataclass(frozen=True)
class Workload:
    """Lengths are in tokens.

    The seed picks only the results' tokens. So every seed gives the same work, and a run with a new one finds
    the histories in the cache and nothing else.
    """

    agents: int = 10
    turns: int = 4
    min_history: int = 20_000
    max_history: int = 100_000
    min_result: int = 50
    max_result: int = 4_000
    output_tokens: int = 320
    temperature: float = 1.0
    top_p: float = 0.95
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("agents", "turns", "min_history", "min_result", "output_tokens"):
            if getattr(self, name) < 1:
                raise KilnError(f"{name} must be at least 1, not {getattr(self, name)}")
        for name in ("history", "result"):
            least, most = getattr(self, f"min_{name}"), getattr(self, f"max_{name}")
            if least > most:
                raise KilnError(f"min_{name}, {least}, is over max_{name}, {most}")
        if not 0 <= self.temperature < math.inf:
            raise KilnError(f"temperature must be 0 or more, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise KilnError(f"top_p must be over 0 and at most 1, not {self.top_p}")

    def script(self) -> list[Agent]:
        """Histories are spread evenly and results by ratio, since most results are short.

        Replies run from half to one and a half times `output_tokens`, or the agents would stay in step.
        """
        order, past, draw = random.Random(0), random.Random("histories"), random.Random(self.seed)
        count = self.agents * self.turns
        ratio = self.max_result / self.min_result
        results = [round(self.min_result * ratio**share) for share in _shares(count)]
        replies = [max(1, round(self.output_tokens * (0.5 + share))) for share in _shares(count)]
        order.shuffle(results)
        order.shuffle(replies)
        turns = [
            Turn(draw.choices(TOKEN_IDS, k=result), reply)
            for result, reply in zip(results, replies, strict=True)
        ]
        spread = self.max_history - self.min_history
        return [
            Agent(
                past.choices(TOKEN_IDS, k=self.min_history + round(spread * share)), turns[n :: self.agents]
            )
            for n, share in enumerate(_shares(self.agents))
        ]


def _shares(count: int) -> list[float]:
    """So many even steps from 0 to 1."""
    return [step / (count - 1) for step in range(count)] if count > 1 else [0.5]
