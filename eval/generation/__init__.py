"""Where the audio comes from: the systems, the grid of their settings, and the hosts."""
