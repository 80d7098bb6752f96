"""Every public call on a small input and on ten times as much: `python benchmarks/scaling.py [PART_OF_A_NAME ...]`.

The model is small and random, with GPT-2's tokenizer, so that the workbench's own share of the time shows. A ratio well
over 10 is growth faster than the input, and a long time with a ratio near 1 is a fixed cost.
"""

import inspect
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import prose
import torch
import transformers
import xarray as xr
from harness import print_row, print_table

import workbench as wb
from workbench.features.dictionary import Dictionary
from workbench.runs.saved import SavedRun

TOKENIZER = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
WORDS = " ".join(prose.passages(400)).split()
# These only name or hold something. Their work is timed in the calls that take or return them.
NOT_CALLS = {"views", "Edit", "HookVariableNames", "HookedOPTForCausalLM", "Generation", "isolated", "visualizer"}
NOT_CALLS |= {"serve", "Server", "role"}  # benchmarks/serve.py times the first two, and the last needs a chat model
Case = tuple[str, Callable[[], Any]]  # what is timed, with its public names in backticks

_numbers = itertools.count()


def new_model(layers: int = 4, vocabulary: int = len(TOKENIZER)) -> Any:
    torch.manual_seed(0)
    sizes = {"n_layer": layers, "n_embd": 32, "n_head": 4, "vocab_size": vocabulary}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=None)).eval()


class Inputs:
    """All that the calls take, `times` as large as the small ones. Each is made when it is first needed."""

    def __init__(self, times: int, folder: Path) -> None:
        self.times, self.folder = times, folder
        folder.mkdir()
        self.model = wb.load(new_model(), tokenizer=TOKENIZER)
        self.texts = [" ".join(WORDS[7 * i :][: 8 + i % 9]) for i in range(100 * times)]
        self.table = pd.DataFrame({"text": self.texts, "odd": np.arange(len(self.texts)) % 2 == 1})
        self.long = TOKENIZER(" ".join(WORDS[:600])).input_ids[: 50 * times]
        self.clean, self.corrupt = torch.randint(1000, (2, 2 * times, 12))
        self.metric = wb.logit_diff(" the", " a")

    def path(self) -> Path:
        return self.folder / str(next(_numbers))

    def capture(self, *args: Any, **options: Any) -> xr.Dataset:
        return wb.capture(self.model, *args, progress=False, **options)

    @cached_property
    def acts(self) -> xr.Dataset:
        return self.capture(self.table, ["post_mlp", "pre_mlp"])

    @cached_property
    def one_text(self) -> xr.Dataset:
        return self.capture(self.long, ["post_mlp", "attn_probs"])

    @cached_property
    def stored(self) -> Path:
        self.capture(self.table, "post_mlp", to=(path := self.path()))
        return path

    @cached_property
    def dictionary(self) -> Path:
        wb.train_features(self.stored, "post_mlp", 1, width=256 * self.times, k=4, steps=1, to=(path := self.path()))
        return path

    @cached_property
    def stores(self) -> Path:
        for number in range(3 * self.times):
            self.capture("A text", "post_mlp", to=self.folder / "stores" / str(number))
        return self.folder / "stores"

    @cached_property
    def csv(self) -> Path:
        pd.concat([self.table] * 100).to_csv(path := self.path().with_suffix(".csv"), index=False)
        return path

    @cached_property
    def checkpoint(self) -> Path:
        new_model(2 * self.times, 256).save_pretrained(path := self.path())
        return path

    @cached_property
    def sparse(self) -> Any:
        predictor = wb.fit_predictor(self.model, self.acts, progress=False)
        return wb.load(new_model(), tokenizer=TOKENIZER, neurons=wb.ActiveNeurons(predictor, top_k=0.5), progress=False)

    @cached_property
    def runs(self) -> Path:
        for number in range(100 * self.times):
            with wb.Run({"lr": number}, self.folder / "runs") as run:
                run.log(0, loss=1.0)
        return self.folder / "runs"

    @cached_property
    def run(self) -> wb.Run:
        with wb.Run({}, self.path()) as run:
            self.log(run)
            self.save(run)
            for step in range(100 * self.times):
                run.log(step + 5000 * self.times, text="a text")
        return run

    @cached_property
    def watched(self) -> xr.Dataset:
        return self.in_a_run(self.watch).history()

    def in_a_run(self, work: Callable[[wb.Run], Any]) -> wb.Run:
        with wb.Run({}, self.path()) as run:
            work(run)
        return run

    def log(self, run: wb.Run) -> None:
        for step in range(5000 * self.times):
            run.log(step, loss=1 / (1 + step), lr=0.1)

    def save(self, run: wb.Run) -> None:
        for number in range(10 * self.times):
            run.save(f"array {number % 5}", np.ones(100))

    def fill(self, run: wb.Run) -> None:
        array, row = run.memmap("rows", (1000 * self.times, 256)), np.ones(256, np.float32)
        for index in range(len(array)):
            array[index] = row

    def watch(self, run: wb.Run) -> None:
        model, ids = new_model(2, 256).train(), torch.randint(256, (2, 16))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with run.watch(model, optimizer, every=1, histograms=True):
            for _ in range(5 * self.times):
                model(ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    def train(self, run: wb.Run) -> None:
        quiet = {"disable_tqdm": True, "report_to": [], "save_strategy": "no", "use_cpu": True}
        settings = transformers.TrainingArguments(self.path(), max_steps=5 * self.times, **quiet)
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(256, (8, 4))]
        callbacks = [run.callback(every=1, stats=True)]
        trainer = transformers.Trainer(new_model(2, 256), settings, train_dataset=data, callbacks=callbacks)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()

    def hooked(self) -> None:
        hooks = [wb.Hook("post_mlp", lambda x, _: x) for _ in range(10 * self.times)]
        with wb.PrecomputeContext(self.model.config, hooks).attach(self.model), torch.no_grad():
            self.model(self.clean[:1])


def experiments(x: Inputs) -> Iterator[Case]:
    model, n, quiet = x.model, x.times, {"progress": False}
    yield "`load`, 2 layers", lambda: wb.load(x.checkpoint)
    yield "`load` and `offload`, 2 layers", lambda: wb.offload(wb.load(x.checkpoint), 150_000 + 10_000 * n, **quiet)
    yield "`load` and `describe`, 2 layers", lambda: wb.describe(wb.load(x.checkpoint))
    yield "a pass in a `PrecomputeContext` of 10 `Hook`s", x.hooked
    yield "`read_prompts`, 10,000 rows", lambda: wb.read_prompts(x.csv)
    yield "`capture`, 100 texts", lambda: x.capture(x.table, "post_mlp")
    yield "`capture`, 100 texts, their means", lambda: x.capture(x.table, "post_mlp", tokens="mean")
    yield "`capture`, 100 texts to disk", lambda: x.capture(x.table, "post_mlp", to=x.path())
    yield "`capture`, 100 texts, gradients", lambda: x.capture(x.table, "post_mlp", metric=x.metric)
    yield "`capture`, attention of 50 tokens", lambda: x.capture(x.long, "attn_probs")
    yield "`generate`, 10 new tokens", lambda: wb.generate(model, "A", max_new_tokens=10 * n)
    yield (
        "`generate`, 10 new tokens, captured",
        lambda: wb.generate(model, "A", None, "post_mlp", max_new_tokens=10 * n),
    )
    yield "`generate`, 20 prompts", lambda: wb.generate(model, x.texts[: 20 * n], max_new_tokens=3)
    score = partial(wb.score, model, x.texts, **quiet)
    yield "`score` by `logit_diff`, 100 texts", lambda: score(x.metric)
    yield "`score` by `log_prob`, 100 texts", lambda: score(wb.log_prob([" the"] * len(x.texts)))
    yield "`score` by a `Metric`, 2 texts", lambda: wb.score(model, x.clean, wb.Metric(lambda y, _: y[:, -1, 0]))
    yield "`score` under `steer`, 100 texts", lambda: score(x.metric, hooks=wb.steer("post_mlp", torch.ones(32)))
    resample = partial(wb.ablate, "post_mlp", method="resample")
    yield "`score` under `ablate`, 100 texts", lambda: score(x.metric, hooks=resample(reference=x.acts))
    patch = partial(wb.patch, model, x.clean, x.corrupt, metric=x.metric, **quiet)
    yield "`patch`, 2 pairs", lambda: patch("pre_block")
    yield "`patch` by `kl_divergence`, 2 pairs", lambda: patch("pre_block", metric=wb.kl_divergence())
    yield "`patch` by attribution, 2 pairs", lambda: patch("post_act", ["layer", "neuron"], method="attribution")
    yield "`path_patch`, 2 pairs", lambda: wb.path_patch(model, x.clean, x.corrupt, metric=x.metric, **quiet)
    pairs, options = (model, x.clean, x.corrupt), {"metric": x.metric, **quiet}
    edges = cache(attribution := partial(wb.edge_attribution, *pairs, **options))
    yield "`edge_attribution`, 2 pairs", attribution
    yield "`circuit_score`, 2 pairs", lambda: wb.circuit_score(*pairs, edges()[::2], rest="mean", **options)
    yield "`faithfulness`, 2 pairs", lambda: wb.faithfulness(*pairs, edges(), **options)
    yield "`logit_lens`, 50 tokens", lambda: wb.logit_lens(model, x.long, " the", **quiet)
    yield "`attribute_logits` of a `logit`, 100 texts", lambda: wb.attribute_logits(model, x.texts, wb.logit(" a"))
    yield "`difference_of_means`, 100 texts", lambda: wb.difference_of_means(x.acts["post_mlp"], "odd")
    yield "`probe`, 100 texts", lambda: wb.probe(x.acts, "odd", variable="post_mlp", **quiet)
    yield "`pca`, 100 texts", lambda: wb.pca(x.acts, variable="post_mlp")
    yield "`similarity`, 100 texts", lambda: wb.similarity(x.acts, variable="post_mlp")
    edit = wb.noise("post_tok_embeddings", 0.1, positions=wb.span([text[:12] for text in x.texts], occurrence=0))
    yield (
        "`score` by `loss`, with `noise` on a `span`, 100 texts",
        lambda: wb.score(model, x.texts, wb.loss(), hooks=edit),
    )
    vector, sets = torch.ones(32), wb.prob(wb.any_of([5, 6]))
    edits = [wb.replace("post_mlp", vector, 0), wb.project_out("post_mlp", vector), wb.clamp("post_mlp", vector, 1)]
    name = "`score` by `prob` of `any_of`, with `replace`, `project_out` and `clamp`, 100 texts"
    yield name, lambda: wb.score(model, x.texts, sets, hooks=edits)
    sae = wb.Features(Dictionary.random(32, 256 * n, k=4), "post_mlp", 1)
    of_features = [wb.splice(sae), wb.clamp(sae, features=7, value=1.0)]
    yield "`splice` of `Features`, 256 wide", lambda: wb.score(model, x.texts[:100], x.metric, hooks=of_features)
    yield "`matrices`, 2 layers", lambda: wb.matrices(wb.load(x.checkpoint)).compute()
    yield "`composition`, 2 layers", lambda: wb.composition(wb.load(x.checkpoint), "key", **quiet)
    yield "`unembed`, 100 directions", lambda: wb.unembed(model, torch.randn(100 * n, 32))
    yield "`steering_sweep`, 3 strengths", lambda: steering_sweep(x)
    yield "`profile`, 2 new tokens", lambda: wb.profile(model, 8, 2 * n, **quiet)
    train = partial(wb.train_features, x.stored, "post_mlp", 1, k=4, batch_size=128, **quiet)
    yield "`train_features`, a pass over 100 texts", lambda: train(width=64, epochs=1)
    yield "`train_features`, 256 features", lambda: train(width=256 * n, steps=5)
    yield "`load_features`, 256 features", lambda: wb.load_features(x.dictionary)
    yield "`evaluate_features`, 2 texts", lambda: wb.evaluate_features(model, wb.load_features(x.dictionary), x.clean)
    yield "`fit_predictor`, 100 texts", lambda: wb.fit_predictor(model, x.acts, **quiet)
    yield "`evaluate_predictor` of `ActiveNeurons`, 2 texts", lambda: wb.evaluate_predictor(x.sparse, x.clean, **quiet)


def steering_sweep(x: Inputs) -> xr.Dataset:
    return wb.steering_sweep(x.model, "A text", "post_mlp", torch.ones(32), range(3 * x.times), 1, max_new_tokens=5)


def stores(x: Inputs) -> Iterator[Case]:
    yield "`open_store` and load, 100 texts", lambda: wb.open_store(x.stored).load()
    yield "`list_stores`, 3 stores", lambda: wb.list_stores(x.stores)
    yield "`shuffled_batches`, 100 texts", lambda: list(wb.shuffled_batches(x.stored, "post_mlp", batch_size=64))
    yield "`wb.select`, 100 texts", lambda: x.acts.wb.select(position=-1)
    yield "`wb.by_sample`, 100 texts", lambda: x.acts.wb.by_sample()
    yield "`wb.pool`, 100 texts", lambda: x.acts.wb.pool()
    yield "`wb.to_csr`, 100 texts", lambda: x.acts["post_mlp"][0].wb.to_csr()
    yield "`top_examples`, 100 texts", lambda: wb.top_examples(x.stored, "post_mlp", progress=False)
    yield "`feature_labels`, 20 labels", lambda: label(x)


def label(x: Inputs) -> None:
    labels = wb.feature_labels(wb.open_store(x.stored)[["post_mlp"]].isel(layer=0), x.path())
    labels.update(dict.fromkeys(range(20 * x.times), "a label"))


def runs(x: Inputs) -> Iterator[Case]:
    def opened() -> SavedRun:
        return wb.open_run(x.run.path)

    def about(run: SavedRun) -> tuple[Any, ...]:
        return run.label, run.status, run.info, run.revision, run.series, run.first_non_finite, x.run.is_closed

    settings = {f"setting {number}": number for number in range(100 * x.times)}
    yield "`Run` and `Run.close`, 100 settings", lambda: wb.Run(settings, x.path()).close()
    yield "`Run.log`, 5,000 steps", lambda: x.in_a_run(x.log)
    yield "`Run.save`, 10 arrays", lambda: x.in_a_run(x.save)
    yield "`Run.save`, a capture of 100 texts", lambda: x.in_a_run(lambda run: run.save("acts", x.acts))
    yield "`Run.store`, 10 paths", lambda: x.in_a_run(lambda run: [run.store() for _ in range(10 * x.times)])
    yield "`Run.memmap`, 1,000 rows, one by one", lambda: x.in_a_run(x.fill)
    yield "`Run.watch`, 5 steps", lambda: x.in_a_run(x.watch)
    yield "`Run.callback`, 5 steps", lambda: x.in_a_run(x.train)
    yield "`open_run` and `Run.history`, 5,000 steps", lambda: opened().history().load()
    yield "`Run.records`, 100 texts", lambda: opened().records("text").load()
    yield "`Run.artifacts` and `Run.load`, of 10", lambda: (opened().artifacts, opened().load("array 0").load())
    yield "a run's properties, 5,000 steps", lambda: about(opened())
    yield "`find_runs`, 100 runs", lambda: wb.find_runs(x.runs)
    yield "`list_runs`, 100 runs", lambda: wb.list_runs(x.runs)
    yield "`histories`, 100 runs", lambda: wb.histories(x.runs).load()
    grid, quiet = {"lr": range(5 * x.times)}, {"progress": False}
    yield "`sweep`, 5 runs", lambda: wb.sweep(lambda run: run.log(0, loss=1), {"lr": 0}, grid, root=x.path(), **quiet)


def visualizers(x: Inputs) -> Iterator[Case]:
    """Each is drawn to a PNG, as a notebook does."""
    model, n, quiet = x.model, x.times, {"progress": False}
    streams, patterns, text = x.one_text["post_mlp"], x.one_text["attn_probs"], "50 tokens"
    neurons = {"over": ["layer", "neuron"], "neurons": range(12 * n), "method": "attribution", "metric": x.metric}
    edges = random_edges(1000 * n)
    arguments: dict[str, tuple[str, Callable[[], Any]]] = {
        "activation_heatmap": (text, lambda: streams[0]),
        "attention_pattern": (text, lambda: patterns[0, :, 0]),
        "head_overview": (text, lambda: patterns),
        "power_spectrum": (text, lambda: streams),
        "token_values": (text, lambda: streams[0, :, 0]),
        "token_norms": (text, lambda: streams[0]),
        "top_tokens": ("100 texts", lambda: x.acts["post_mlp"][0, :, 0]),
        "history_lines": ("5,000 steps", lambda: x.run.history("loss")["loss"]),
        "histogram_over_time": ("5 steps", lambda: x.watched["gradients/histogram"].isel(layer=0)),
        "line_plot": ("10,000 values", lambda: xr.DataArray(np.random.default_rng(0).random(10_000 * n))),
        "array_heatmap": ("500 rows", lambda: xr.DataArray(np.random.default_rng(0).random((500 * n, 500)))),
        "patching_effect": ("12 neurons", lambda: wb.patch(model, x.clean, x.corrupt, "post_act", **neurons, **quiet)),
        "feature_examples": ("100 texts", lambda: wb.top_examples(x.acts, "post_mlp").isel(layer=0, hidden=0)),
        "circuit_graph": ("1,000 edges", lambda: edges),
        "faithfulness_curve": ("5 sizes", lambda: xr.DataArray(np.ones(5 * n), {"size": range(5 * n)}, "size")),
        "logit_lens": ("10 tokens", lambda: wb.logit_lens(model, x.long[: 10 * n], **quiet)),
        "logit_attribution": ("2 layers", lambda: wb.attribute_logits(wb.load(x.checkpoint), [1, 2], wb.logit(3))),
        "pca_scatter": ("100 texts", lambda: wb.pca(x.acts, "odd", variable="post_mlp")),
        "layer_similarity": ("100 texts", lambda: wb.similarity(x.acts, variable="post_mlp")),
        "probe_scores": ("2 layers", lambda: probe_of_layers(x)),
        "steering_texts": ("3 strengths", lambda: steering_sweep(x)),
        "generation_profile": ("2 lengths", lambda: wb.profile(model, range(1, 1 + 2 * n), 2, repeats=1, **quiet)),
    }
    for name, (size, make) in arguments.items():
        yield f"`views.{name}`, {size}", partial(_draw, getattr(wb.views, name), cache(make))
    yield "`top_edges`, 1,000 edges", partial(wb.top_edges, edges, 100 * n)
    yield f"`views.head_scores`, {text}", lambda: wb.views.head_scores(patterns)


def random_edges(count: int) -> xr.DataArray:
    nodes, random = np.array(["embed", *(f"mlp {layer}" for layer in range(30)), "logits"]), np.random.default_rng(0)
    senders, receivers = nodes[np.sort(random.random((count, len(nodes))).argsort()[:, :2]).T]
    return xr.DataArray(
        random.normal(size=count), {"sender": ("edge", senders), "receiver": ("edge", receivers)}, "edge"
    )


def probe_of_layers(x: Inputs) -> xr.Dataset:
    ids, labels = torch.randint(256, (20, 1)), {"odd": [False, True] * 10}
    return wb.probe(wb.capture(wb.load(x.checkpoint), ids, "post_mlp", labels=labels), "odd", progress=False)


def _draw(visualizer: Callable[..., Any], argument: Callable[[], Any]) -> bytes:
    return wb.views.to_png(visualizer(argument()))


def seconds(call: Callable[[], Any]) -> float:
    """The best of up to three calls. The first, which also makes the inputs, is not among them."""
    call()
    times: list[float] = []
    while len(times) < 3 and sum(times) < 0.5:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)


def first_use(code: str) -> float:
    """In a new process, with its imports."""
    script = f"import time; started = time.perf_counter(); {code}; print(time.perf_counter() - started)"
    return float(subprocess.check_output([sys.executable, "-c", script], stderr=subprocess.DEVNULL))


def public_names() -> set[str]:
    names = {*wb.__all__, *(f"views.{each.name}" for each in wb.views.visualizers())}
    for prefix, kind in (("Run", wb.Run), ("wb", wb.store.WorkbenchAccessor)):
        names |= {f"{prefix}.{name}" for name, _ in inspect.getmembers(kind, inspect.isfunction) if name[0] != "_"}
    return names - NOT_CALLS


def compare(groups: Iterable[Callable[[Inputs], Iterator[Case]]], folder: Path, wanted: list[str]) -> set[str]:
    """Print a table for each group, and return the names that its cases cover."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    small, large, covered = Inputs(1, folder / "small"), Inputs(10, folder / "large"), set[str]()
    for group in groups:
        print_table(group.__name__.capitalize(), ["Call, and the small input", "ms", "ten times, ms", "ratio"])
        for (name, call), (_, larger) in zip(group(small), group(large), strict=True):
            covered.update(name.split("`")[1::2])
            if not wanted or any(part in name for part in wanted):
                first, second = seconds(call), seconds(larger)
                print_row([name, f"{1000 * first:,.1f}", f"{1000 * second:,.1f}", f"{second / first:.1f}"])
    return covered


def main(folder: Path, wanted: list[str]) -> None:
    timed = compare([experiments, stores, runs, visualizers], folder, wanted)
    assert not (missing := public_names() - timed), f"Not timed: {sorted(missing)}"
    if not wanted:
        small = Inputs(1, folder / "first")
        uses = {
            "`import workbench`": "pass",
            "`open_store`": f"wb.open_store({str(small.stored)!r})",
            "`Run`, and a `log`": f"wb.Run({{}}, {str(small.path())!r}).log(0, loss=1)",
            "`load`": f"wb.load({str(small.checkpoint)!r})",
            "`load` and `capture`": f"wb.capture(wb.load({str(small.checkpoint)!r}), [1, 2], 'post_mlp')",
        }
        codes = {name: f"import workbench as wb; {code}" for name, code in uses.items()}
        codes["transformers alone, loading the same"] = (
            f"import transformers; transformers.AutoModelForCausalLM.from_pretrained({str(small.checkpoint)!r})"
        )
        print_table("First use", ["", "s"], ([name, f"{first_use(code):.2f}"] for name, code in codes.items()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        main(Path(home), sys.argv[1:])
