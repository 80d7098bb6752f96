"""Cold decoding with a draft, in 40% of a model's size, against accelerate: `python benchmarks/speculation.py`."""

import tempfile

import disk
from harness import Worker, print_row, print_table, race

MODELS = {  # with a budget, and the smallest assistant that has its vocabulary
    "GPT-2 medium": ("openai-community/gpt2-medium", 567_000_000, "distilbert/distilgpt2"),
    "SmolLM2-360M": ("HuggingFaceTB/SmolLM2-360M-Instruct", 578_000_000, "HuggingFaceTB/SmolLM2-135M-Instruct"),
}
PROMPTS = {
    "prose": "The lighthouse had stood empty for thirty years when a letter arrived from",
    "code": 'def merge_sorted(left, right):\n    """Merge two sorted lists into one."""\n',
    "chat": "User: Why does bread rise?\nAssistant:",
}
NEW_TOKENS = 64


def main() -> None:
    print_table("Seconds a token", ["model", "prompt", "workbench", "accelerate", "accelerate, assisted"])
    for title, (name, budget, assistant) in MODELS.items():
        with tempfile.TemporaryDirectory() as parent:
            checkpoint = disk.downloaded(name, parent)
            with (
                Worker("offloaded", checkpoint, budget) as ours,
                Worker("accelerate", checkpoint, budget) as peer,
                Worker("accelerate", checkpoint, budget, assistant) as assisted,
            ):
                workers = {"ours": ours, "peer": peer, "assisted": assisted}
                race({key: worker.decode("Hello", 8, True) for key, worker in workers.items()}, 1)
                for kind, prompt in PROMPTS.items():
                    own, *others = race({k: w.decode(prompt, NEW_TOKENS, True) for k, w in workers.items()}, 1).values()
                    assert all(other.value == own.value for other in others)
                    times = (f"{r.seconds / NEW_TOKENS:.3f} ({r.seconds / own.seconds:.1f}x)" for r in others)
                    print_row([title, kind, f"{own.seconds / NEW_TOKENS:.3f}", *times])


if __name__ == "__main__":
    main()
