"""The clients that put load on a server, and read what it reports."""
