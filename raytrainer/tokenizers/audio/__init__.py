"""Audio files, and the codecs that turn sound into codes. Sound is always mono float32, full scale 1."""
