"""The ledger: which release each channel is pinned to, and its history."""
