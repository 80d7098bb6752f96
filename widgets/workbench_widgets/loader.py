"""What a Workbench without a model shows: the choice of a model, its device and its memory."""

from collections.abc import Callable
from typing import Any

import ipywidgets

import workbench as wb

from .background import Worker
from .bars import without_bars
from .parts import Part, PlainText, field, row
from .remedies import reworded

_MODELS = (
    "openai-community/gpt2",
    "openai-community/gpt2-medium",
    "EleutherAI/pythia-70m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
_REMEDIES = {
    r"pass token=": "log in with `hf auth login` in a terminal",
    r"Pass memory='auto' or a size": "Set Memory budget to auto or a size",
    r"dtype='(\w+)'": r"set Precision to \1",
    r"Pass device='cpu'": "Set Device to cpu",
    r"pass the argument `trust_remote_code=True`": "run Workbench(wb.load(name, trust_remote_code=True)) in a cell",
}


def devices() -> list[tuple[str, str]]:
    """A label and a name for each device, with the GPUs first."""
    import torch  # not above, since browsing runs does without it

    if not torch.accelerator.is_available():
        return [("cpu", "cpu")]
    kind: Any = torch.accelerator.current_accelerator()
    names = [f"{kind.type}:{index}" for index in range(torch.accelerator.device_count())]
    return [*((f"{name} (GPU)", name) for name in names), ("cpu", "cpu")]


class Loader(Part):
    """It loads on `worker`, and then calls `on_loaded` with the model."""

    def __init__(self, worker: Worker, on_loaded: Callable[[Any], None]) -> None:
        name = ipywidgets.Combobox(
            _MODELS[0], options=_MODELS, description="Model", placeholder="a hub name or a folder"
        )
        self.name = field(name, 300)
        self.device = field(ipywidgets.Dropdown(description="Device", options=devices()), 115)
        dtypes = [("default", ""), *((each, each) for each in ("float32", "bfloat16", "float16"))]
        self.dtype = field(ipywidgets.Dropdown(description="Precision", options=dtypes), 95)
        self.memory = field(ipywidgets.Text(description="Memory budget", placeholder="none, or 4GB"), 120)
        self.button = ipywidgets.Button(description="Load", button_style="primary")
        self.button.on_click(lambda _: self._press())
        self._status = PlainText(style="wb-status", role="status")
        self._worker, self._on_loaded = worker, on_loaded
        hint = "With a budget, weights that do not fit in it are read from disk as the model runs."
        controls = row(self.name, self.device, self.dtype, self.memory, self.button, self._status)
        super().__init__([controls, PlainText(hint, "wb-muted")])
        self.add_class("wb-stack")

    def _press(self) -> None:
        if not self.button.disabled:  # the second click of a double click may come before the browser knows
            self._show_busy(True)
            self._worker.submit(self._load)

    def _show_busy(self, is_busy: bool) -> None:
        for control in (self.name, self.device, self.dtype, self.memory, self.button):
            control.disabled = is_busy
        self._status.text = "Loading… A first download may take minutes." * is_busy

    def _load(self) -> None:
        def progress(done: float) -> None:
            self._worker.check()
            self._status.text = f"Loading… {done:.0%}"

        options: dict[str, Any] = {
            name: getattr(self, name).value.strip() or None for name in ("device", "dtype", "memory")
        }
        try:
            with reworded(_REMEDIES), without_bars():
                model = wb.load(self.name.value.strip(), progress=progress, **options)
            if model.tokenizer is None:
                raise ValueError("The panel needs a model with a tokenizer, and this folder has none.")
            self._on_loaded(model)
        except Exception:
            self._show_busy(False)
            raise
