"""What a checkpoint's config and headers say of whether it can be served, read before any weight loads."""
