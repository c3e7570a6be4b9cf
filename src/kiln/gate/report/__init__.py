"""The page that people read after a gate run."""
