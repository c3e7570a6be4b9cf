"""The patch series: reading it, applying it, judging it against another vLLM, and editing it."""
