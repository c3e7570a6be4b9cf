"""A gated release on its way to another channel, or to a site with its own ledger."""
