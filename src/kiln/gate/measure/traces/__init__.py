"""Real coding agents' traffic: the lengths of their turns, filled with made-up words and sent with tools."""
