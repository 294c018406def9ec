"""Speech recognition with Whisper: transcripts, and the times of words."""
