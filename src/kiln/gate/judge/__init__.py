"""From raw measurements to a verdict."""
