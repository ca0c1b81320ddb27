"""The text task with faults in fixed batches, found through an entry point like any outside task."""

import torch

from raytrainer.model.transformer import LossOutput, Transformer
from raytrainer.tasks.text import TextTask

LONE_NAN, LONE_SPIKE, LASTING_NAN = 12, 36, range(48, 58)


class FaultyModel(Transformer):
    def forward(self, batch):
        score = super().forward(batch)
        return LossOutput(score.losses * batch["fault"].prod(), score.counts) if "fault" in batch else score


class FaultyTask(TextTask):
    def build_model(self):
        return FaultyModel(self.architecture)

    def batch(self, rows, draws, warmup_done=1.0):
        batch = super().batch(rows, draws, warmup_done)
        if draws is not None:
            batch["fault"] = torch.ones(len(draws.places))
            # Only in the global batch's last window, so the leading worker never sees it for itself.
            if self.config.train.batch_size - 1 in draws.places:
                if draws.batch == LONE_NAN or draws.batch in LASTING_NAN:
                    batch["fault"][-1] = torch.nan
                elif draws.batch == LONE_SPIKE:
                    batch["fault"][-1] = 100
        return batch
