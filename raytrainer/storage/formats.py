"""Every stored format, with the newest version that this release knows. docs/formats.md describes them."""

from raytrainer.storage.manifest import Format

DATA = Format("raytrainer-data", 1)
MODEL = Format("raytrainer-model", 1)
RUN = Format("raytrainer-run", 1, file="state.json")
SWEEP = Format("raytrainer-sweep", 1, file="sweep.json")
HF_EXPORT = Format("raytrainer-hf", 1, file="raytrainer.json")
