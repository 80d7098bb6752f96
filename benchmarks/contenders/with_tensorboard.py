import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from .scalars import NAMES, scalars


class Contender:
    def __init__(self, root: str) -> None:
        self.root = root

    def write(self, steps: int) -> None:
        with SummaryWriter(self.root, max_queue=10_000) as writer:  # the default queue of 10 is slower
            for step in range(steps):
                for name, value in scalars(step).items():
                    writer.add_scalar(name, value, step)

    def read(self) -> np.ndarray:
        events = EventAccumulator(self.root, {"scalars": 0}).Reload()
        return np.array([[event.value for event in events.Scalars(name)] for name in NAMES])
