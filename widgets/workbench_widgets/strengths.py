"""The strength of a steering hook: a slider, and a box for a number beyond the slider's ends."""

import math
from typing import Any

import ipywidgets

from .parts import Part, field

_REACH, _STEPS = 10.0, 100  # to each side of zero


class Strength(Part):
    """`number` holds the value. The slider grows or shrinks by powers of ten to suit a number that is typed."""

    def __init__(self, value: float = 1.0) -> None:
        self.number = ipywidgets.FloatText(value, step=None, layout={"width": "70px"}, tooltip="Strength")
        self.slider = field(ipywidgets.FloatSlider(description="Strength", readout=False), 190)
        super().__init__([self.slider, self.number])
        self.add_class("wb-strength")
        self._is_linking = False
        self._typed()
        self.number.observe(self._typed, "value")
        self.slider.observe(self._dragged, "value")

    def _typed(self, _: object = None) -> None:
        if self._is_linking or not math.isfinite(value := self.number.value):
            return
        reach = 10.0 ** math.ceil(math.log10(abs(value))) if value else _REACH
        reach = reach if abs(value) < 1 / _REACH else max(reach, _REACH)
        self._is_linking = True
        try:
            with self.slider.hold_sync():
                self.slider.min, self.slider.max, self.slider.step = -reach, reach, reach / _STEPS
                self.slider.value = value
        finally:
            self._is_linking = False

    def _dragged(self, change: Any) -> None:
        if not self._is_linking:
            self._is_linking = True
            try:
                self.number.value = float(f"{change.new:.6g}")
            finally:
                self._is_linking = False
