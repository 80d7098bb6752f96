"""Put dictionaries into a model's graph (docs/feature-circuits.md).

Each is one more stage, which takes the place of the senders that its variable is the sum of. They send to its nodes
and to nothing later. A transcoder's stage replaces that of its MLP.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...anatomy.places import sites_of
from ...features.variable import Features
from ...hooks.edits.ablation import Ablation
from ...variables.names import IN_BLOCKS, V
from ...variables.selection import Indices, in_range, integers
from ...variables.variable import Point
from .attribution import Attribution
from .building import EMBEDDING, graph_of
from .feature_nodes import BeforeHooks, FeatureInputs, FeatureOutputs, TranscoderInputs
from .feature_pruning import strongest_features
from .feature_split import Split
from .graph import Stage, ends_of
from .receivers import BranchInput, EditsInput
from .senders import AtPoint
from .task import Task

type Dictionaries = Features | Iterable[Features] | Mapping[Features, Indices] | None
type _Kept = dict[Features, list[int] | None]  # the features that are nodes, or None where that is still open

_USUALLY_KEPT = 32
_RECORD = "features"  # the attribute of a result that has each dictionary's kept features, as JSON
_DIGESTS = "dictionaries"  # and the one that has the digest of each one's weights
_STREAMS = (V.PRE_BLOCK, V.POST_ATTN, V.POST_MLP)
_ENTRIES: dict[str, V] = {V.ATTN_RESIDUAL: V.PRE_ATTN, V.MLP_RESIDUAL: V.PRE_MLP}


def with_strongest_features(task: Task, features: Dictionaries, keep: int | None, how: Attribution) -> Task:
    """The task on a graph with these dictionaries. Those whose features are not listed are pruned by attribution."""
    kept = _listed(task, features)
    pruned = [sae for sae, own in kept.items() if own is None]
    if keep is not None and (isinstance(keep, bool) or not isinstance(keep, int | np.integer) or keep < 1):
        raise ValueError(f"`keep` is how many features of each dictionary become nodes, from 1, and not {keep!r}.")
    if keep is not None and not pruned:
        raise ValueError("`keep` prunes the dictionaries in features=[...], and there is none to prune.")
    if pruned:
        _with(task, kept)  # what cannot be a node is refused before any pass
        ablated = {_point(task, sae): _ablated(task, sae) for sae in pruned}
        first, task = task.halves()
        kept |= zip(pruned, strongest_features(first, ablated, how, keep or _USUALLY_KEPT), strict=True)
    return _with(task, kept)


def with_features_of(task: Task, features: Dictionaries, edges: Any) -> Task:
    """The task on the graph that these edges were scored on."""
    kept = _listed(task, features)
    recorded, digests = (json.loads(getattr(edges, "attrs", {}).get(key, "{}")) for key in (_RECORD, _DIGESTS))
    if lacking := [name for name in recorded if name not in kept]:
        raise ValueError(f"These edges were scored with the dictionary {lacking[0]}. Pass it in features=[...].")
    names = set() if recorded.keys() >= set(kept) else set(np.concatenate(ends_of(edges)))
    for sae, own in kept.items():
        if sae in digests and digests[sae] != sae.digest:
            raise ValueError(f"These edges were scored with other weights of the dictionary {sae}. Score them again.")
        if own is not None and sorted(own) != sorted(recorded.get(sae, own)):
            raise ValueError(f"These edges were scored with other features of {sae} as nodes. Pass features=[...].")
        if own is not None or sae in recorded:
            kept[sae] = recorded.get(sae, own)
        elif f"rest {sae}" in names:
            raise ValueError(
                f"These edges do not tell which features 'rest {sae}' stands for. Pass a selection from the result of "
                "wb.edge_attribution, or list those that are nodes of their own, as in features={sae: [7, 12]}."
            )
        else:
            found = (re.fullmatch(rf"feature {re.escape(sae)} (\d+)", name) for name in names)
            kept[sae] = in_range(sorted(int(each[1]) for each in found if each), sae.width, "feature")
    return _with(task, kept)


def _listed(task: Task, features: Dictionaries) -> _Kept:
    given: list[Any] = [] if features is None else [features]
    given = list(features) if isinstance(features, Iterable) and not isinstance(features, str) else given
    kept: _Kept = {}
    for sae in given:
        if not isinstance(sae, Features):
            raise TypeError(f"`features` takes dictionaries, such as those of wb.load_features, and not {sae!r}.")
        sites_of(task.session.model, sae)  # it refuses a dictionary that does not fit the model
        for other in kept:
            if other.name == sae.name or _point(task, other).written == _point(task, sae).written:
                raise ValueError(f"Each dictionary needs a name and a place of its own, unlike {other!r} and {sae!r}.")
        own = integers(features[sae], "features") if isinstance(features, Mapping) else None
        kept[sae] = None if own is None else in_range(own, sae.width, "feature")
    return kept


def _point(task: Task, sae: Features) -> Point:
    return Point(sae, None if sae.layer is None else sae.layer % len(task.session.engine.anatomy.blocks))


def _with(task: Task, kept: _Kept) -> Task:
    if not kept:
        return task
    ablated = {sae: _ablated(task, sae) for sae in kept}
    edited = [_point(task, sae).source for sae, own in ablated.items() if own]
    graph = graph_of(task.session, edited) if edited else task.graph
    stages = [_before_hooks(stage, edited) for stage in graph.stages]
    for sae, own in kept.items():
        split, point = Split.of(sae, own or [], ablated[sae]), _point(task, sae)
        senders = FeatureOutputs(split.names, sum(split.sizes), split, point)
        stages = (_with_transcoder if sae.writes else _with_autoencoder)(stages, senders)
    attrs = {**graph.attrs, _RECORD: json.dumps({sae.name: own for sae, own in kept.items()})}
    attrs[_DIGESTS] = json.dumps({sae.name: sae.digest for sae in kept})
    return replace(task, graph=replace(graph, stages=tuple(stages), attrs=attrs))


def _before_hooks(stage: Stage, edited: list[Point]) -> Stage:
    if isinstance(own := stage.senders, AtPoint) and own.point in edited:
        return replace(stage, senders=BeforeHooks(own.names, own.width, own.point))
    return stage


def _with_autoencoder(stages: list[Stage], senders: FeatureOutputs) -> list[Stage]:
    point = senders.point.source
    if point.variable in _STREAMS:
        at = next(at for at, stage in enumerate(stages) if _reads_on_from(stage, point))
        replaced = stages[at].reads
    elif point.variable in _ENTRIES:
        replaced = (branch := _branch(stages, point)[0],)
        at = branch + 1
    else:
        raise ValueError(
            f"{senders.split.sae} is an autoencoder of {point.variable}, which is neither the stream nor what a branch "
            f"adds to it, so its features are no nodes. Those of {', '.join([*_STREAMS, *_ENTRIES])} are. wb.patch "
            "attributes to any dictionary."
        )

    def moved(stage: Stage) -> Stage:
        others = {read + (read >= at) for read in stage.reads if read not in replaced}
        return replace(stage, reads=tuple(sorted(others | ({at} if len(others) < len(stage.reads) else set()))))

    stage = Stage(FeatureInputs(senders.names, point, senders.split), senders, replaced)
    return [*stages[:at], stage, *map(moved, stages[at:])]


def _with_transcoder(stages: list[Stage], senders: FeatureOutputs) -> list[Stage]:
    source, written = senders.point.source, senders.point.written
    at, mlp = _branch(stages, written) if written.variable == V.MLP_RESIDUAL else (0, None)
    if mlp is None or source not in (mlp.entry, mlp.stream):
        raise ValueError(
            f"{senders.split.sae} goes from {source.variable} to {written.variable}. To take an MLP's place in the "
            "graph, a transcoder reads pre_mlp or the stream that this is made of, and writes mlp_residual."
        )
    norm = mlp.norm if source == mlp.entry else None
    receivers = TranscoderInputs(senders.names, mlp.stream, senders.split, mlp, norm)
    return [*stages[:at], Stage(receivers, senders, stages[at].reads), *stages[at + 1 :]]


def _branch(stages: list[Stage], residual: Point) -> tuple[int, BranchInput]:
    entry = Point(_ENTRIES[residual.variable], residual.layer)
    inputs = ((at, stage.receivers) for at, stage in enumerate(stages))
    return next((at, own) for at, own in inputs if isinstance(own, BranchInput) and own.entry == entry)


def _reads_on_from(stage: Stage, point: Point) -> bool:
    """Whether it reads the stream as that leaves this point, after any hooks there, or later."""
    if stage.receivers is None or (isinstance(stage.receivers, EditsInput) and stage.receivers.stream == point):
        return False
    own, other = ((each.layer, IN_BLOCKS.index(each.variable)) for each in (stage.receivers.stream, point))
    return own >= other


def _ablated(task: Task, sae: Features) -> list[int]:
    """The features that hooks set to zero. Each node encodes an input of its own, on which no hook can be run."""
    source = _point(task, sae).source
    hooks = [hook for point, hook in task.session.engine.wiring.hooks() if point == source]
    if source.variable != V.PRE_MLP and not any(hook.variable == sae for hook in hooks):
        return []  # they come before the dictionary
    ablated, is_in_place = set[int](), source != EMBEDDING and (sae.writes is None or source.variable == V.PRE_MLP)
    for hook in hooks:
        is_zero = isinstance(hook, Ablation) and hook.method == "zero" and hook.selection.positions.given is None
        if not (isinstance(hook, Ablation) and is_zero and hook.variable == sae and is_in_place):
            raise ValueError(
                f"{hook} acts on the features of {sae} or beside them, where a graph has no node for it. Features that "
                "are nodes can only be ablated to zero at all positions, with no other hook at that place, and not at "
                "the embedding or in a transcoder of the stream. Leave out the hook or the dictionary."
            )
        ablated.update(hook.selection.units_at(source.layer, sae.width))
    return sorted(ablated)
