import os
import tempfile

import xarray as xr

import workbench as wb

from . import with_offloading
from .on_disk import OnDisk


class Contender(with_offloading.Contender):
    def __init__(self, checkpoint: str, budget: str, predictor: str, threshold: str) -> None:
        OnDisk.__init__(self, checkpoint)
        tempfile.tempdir = str(self.root)  # so that the neurons' rows go cold with the checkpoint
        neurons = wb.ActiveNeurons(xr.load_dataset(predictor, engine="h5netcdf"), threshold=float(threshold))
        self.model = wb.load(self.folder, memory=budget, device="cpu", neurons=neurons, progress=False)
        os.sync()
