"""A rehearsal of the first use of a release: its files, a hub to serve them, and a stopwatch."""
