"""Text tokenizers and audio codecs: what turns a user's data into ids, and back."""
