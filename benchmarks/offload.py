"""Models in a quarter of their float32 size, against accelerate, fpwap and the disk: `python benchmarks/offload.py`.

Linux only. The checkpoints go to the temporary folder, so `TMPDIR` chooses the disk.
"""

import statistics
import tempfile

import disk
import prose
from harness import Worker, check_equal, print_table, race

MODELS = {
    "GPT-2 medium": ("openai-community/gpt2-medium", 355_000_000),
    "SmolLM2-360M": ("HuggingFaceTB/SmolLM2-360M-Instruct", 362_000_000),
}
PROMPT, NEW_TOKENS = "The quickest way to learn a language is", 24


def decoding(title: str, checkpoint: str, resident: Worker, ours: Worker, peer: Worker) -> None:
    # A file that was just written is cached in small pages. From its sixteenth pass, the workbench gathers them.
    race({"warm-up": ours.decode(PROMPT, 2, False)}, 1)
    early, rows = ours.decode(PROMPT, 12, False)().seconds / 12, []
    for cold in (False, True):
        calls = {"workbench": ours, "accelerate": peer} | ({} if cold else {"resident": resident})
        calls = {name: worker.decode(PROMPT, NEW_TOKENS, cold) for name, worker in calls.items()}
        race(calls, 1)
        before, results = ours.bytes_moved()().value, race(calls, 3)
        assert all(result.value == results["workbench"].value for result in results.values())
        seconds = {name: result.seconds for name, result in results.items()}
        if cold:
            rate = statistics.median(disk.read_rate(checkpoint) for _ in range(5))
            seconds[f"the disk's limit, {rate / 1e9:.1f} GB/s"] = (ours.bytes_moved()().value - before) / 3 / rate
        rows += (
            [f"{name}, {'cold' if cold else 'warm'}", f"{s / NEW_TOKENS:.3f}", f"{s / seconds['workbench']:.2f}x"]
            for name, s in seconds.items()
        )
    rows.append(["workbench, warm, before its pages are gathered", f"{early:.3f}", ""])
    print_table(f"{title}: {NEW_TOKENS} new tokens", ["", "s/token", "workbench's speed over it"], rows)


def capturing(title: str, resident: Worker, ours: Worker, peer: Worker, fpwap: Worker) -> None:
    texts = prose.passages(40)
    tokens, layers = ours.count(texts)().value
    layer = layers // 2
    calls = {"workbench": ours.capture(texts, layer, True), "resident": resident.capture(texts, layer, False)}
    race(calls, 1)
    calls["accelerate, dataset order, batches of 8"] = peer.capture(texts, layer, 8, False)
    for name, call in {
        "accelerate, sorted": lambda size: peer.capture(texts, layer, size, True),
        "fpwap, bucketed": lambda size: fpwap.capture(texts, layer, size),
    }.items():
        trials = race({size: call(size) for size in (4, 16)}, 1)
        best = min(trials, key=lambda size: trials[size].seconds)
        calls[f"{name}, best batch ({best})"] = call(best)
    results = race(calls, 3)
    check_equal(results, 1e-3)
    seconds = results["workbench"].seconds
    print_table(
        f"{title}: cold capture of layer {layer}, {tokens} tokens",
        ["", "tokens/s", "workbench's speed over it"],
        ([name, f"{tokens / r.seconds:,.0f}", f"{r.seconds / seconds:.2f}x"] for name, r in results.items()),
    )


def main() -> None:
    for title, (name, budget) in MODELS.items():
        with tempfile.TemporaryDirectory() as parent:
            checkpoint = disk.downloaded(name, parent)
            with (
                Worker("offloaded", checkpoint) as resident,
                Worker("offloaded", checkpoint, budget) as ours,
                Worker("accelerate", checkpoint, budget) as peer,
                Worker("fpwap", checkpoint) as fpwap,
            ):
                decoding(title, checkpoint, resident, ours, peer)
                capturing(title, resident, ours, peer, fpwap)


if __name__ == "__main__":
    main()
