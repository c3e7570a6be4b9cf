"""How GLM-5.2's router spreads its tokens over the experts.

The counts are from results/colibri-119/coactivation_glm52_overlay.json in doramirdor/mbolt (MIT), traced by
pierre427. They are a small sample: 1,270 decoded tokens of ten prompts.
"""

# How often a layer's busiest expert of 256 was chosen, then its second busiest, as the mean of 75 layers.
_COUNTS = """
    291.6 224.1 195.5 175.6 162.9 153.4 145.4 138.4 132.8 126.9 121.5 117.1 113.7 110.3 107.4 104.5 102.4
    100.4 98.1 95.9 93.9 91.7 89.6 88.3 86.7 85.3 83.9 82.2 80.9 79.5 78.3 77.1 76.0 74.9 73.8 72.9 71.8
    70.9 69.9 69.0 68.1 67.3 66.5 65.5 64.8 63.9 63.2 62.5 61.7 61.0 60.5 59.8 59.1 58.6 57.8 57.2 56.6 56.0
    55.5 55.0 54.5 53.9 53.3 52.7 51.9 51.5 51.0 50.6 50.1 49.7 49.2 48.8 48.3 47.9 47.4 47.0 46.6 46.1 45.6
    45.2 44.7 44.4 43.9 43.5 43.2 42.8 42.5 42.1 41.8 41.3 40.9 40.5 40.2 39.9 39.5 39.1 38.8 38.4 38.1 37.7
    37.4 37.0 36.6 36.3 35.9 35.6 35.3 34.9 34.7 34.4 34.1 33.6 33.4 33.0 32.7 32.3 32.0 31.7 31.5 31.2 30.9
    30.6 30.2 30.0 29.7 29.3 29.1 28.9 28.5 28.3 28.0 27.8 27.4 27.2 26.9 26.7 26.4 26.2 26.0 25.7 25.5 25.2
    25.0 24.7 24.5 24.2 23.9 23.6 23.4 23.2 22.9 22.7 22.3 22.1 21.9 21.6 21.4 21.2 21.0 20.8 20.5 20.2 19.9
    19.7 19.5 19.3 19.0 18.8 18.6 18.3 18.1 17.9 17.7 17.4 17.2 17.0 16.9 16.6 16.4 16.1 16.0 15.8 15.6 15.4
    15.2 15.0 14.8 14.6 14.3 14.2 13.9 13.7 13.4 13.2 13.1 12.9 12.7 12.5 12.3 12.1 11.8 11.7 11.5 11.3 11.0
    10.8 10.6 10.4 10.2 10.0 9.8 9.6 9.5 9.2 9.0 8.8 8.6 8.4 8.3 8.0 7.8 7.7 7.5 7.4 7.2 7.0 6.8 6.6 6.4 6.2
    5.9 5.6 5.5 5.3 5.1 4.9 4.8 4.5 4.4 4.2 4.0 3.8 3.6 3.4 3.1 3.0 2.8 2.5 2.3 2.1 1.9 1.5 1.2 0.9 0.7 0.4
"""


def shares(experts: int) -> list[float]:
    """Each expert's share of all choices, the busiest first. A pruned model is taken to keep the busiest."""
    counts = [float(count) for count in _COUNTS.split()]
    if not 0 < experts <= len(counts):
        raise ValueError(f"the load is known for up to {len(counts)} experts, not {experts}")
    total = sum(counts[:experts])
    return [count / total for count in counts[:experts]]
