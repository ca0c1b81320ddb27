"""All of audio: files, codecs and the music tasks. Sound is always mono float32, full scale 1."""
