"""What people read after a gate run."""
