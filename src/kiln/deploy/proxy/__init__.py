"""The proxy that holds a channel's address, and makes requests wait while no server can take them."""
