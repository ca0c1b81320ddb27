"""The built-in codecs, which turn sound into codes and back."""
