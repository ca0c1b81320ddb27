"""How an audio file is known. Apart from the reader, so that text never waits for an audio library."""

AUDIO_SUFFIXES = frozenset({".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a"})
