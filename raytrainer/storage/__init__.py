"""Where files live, and how a set of them is committed."""

from raytrainer.storage.folder import Folder, cache_folder, is_uri, local_cache_folder, output_folder
from raytrainer.storage.formats import MANIFEST, Damaged, Format

__all__ = [
    "MANIFEST",
    "Damaged",
    "Folder",
    "Format",
    "cache_folder",
    "is_uri",
    "local_cache_folder",
    "output_folder",
]
