"""Cold decoding of 64 random experts, 8 routed, in a quarter of their size: `python benchmarks/experts.py`."""

import tempfile
from pathlib import Path

import torch
from harness import Worker, print_table, race
from transformers import AutoModelForCausalLM, AutoTokenizer, OlmoeConfig

NEW_TOKENS = 64


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 6, "num_attention_heads": 8}
    config = OlmoeConfig(vocab_size=len(tokenizer), num_experts=64, num_experts_per_tok=8, eos_token_id=2, **sizes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    size = 4 * model.num_parameters()
    with tempfile.TemporaryDirectory() as parent:
        for part in (model, tokenizer):
            part.save_pretrained(checkpoint := Path(parent, "model"))
        with Worker("offloaded", checkpoint, size // 4) as ours, Worker("accelerate", checkpoint, size // 4) as peer:
            workers = {"workbench": ours, "accelerate": peer}
            race({name: worker.decode("Hello", 2, True) for name, worker in workers.items()}, 1)
            prompt = "The lighthouse had stood empty for thirty years"
            own, other = race({name: w.decode(prompt, NEW_TOKENS, True) for name, w in workers.items()}, 3).values()
    assert own.value == other.value
    times = [
        f"{own.seconds / NEW_TOKENS:.3f}",
        f"{other.seconds / NEW_TOKENS:.3f} ({other.seconds / own.seconds:.1f}x)",
    ]
    print_table(f"Seconds a token, {size / 1e9:.1f} GB, {len(set(own.value))} distinct tokens", list(workers), [times])


if __name__ == "__main__":
    main()
