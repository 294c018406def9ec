"""From a text and its options to speech: pieces, takes, voices, states and streams."""
