"""Which weights stay on the compute device, and how much of the budget goes to moving the others."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

# A CPU's kernels round differently by where a matrix starts within this many bytes. Weights keep their place in it.
ALIGNMENT = 64
MOST_SLOTS = 5  # one in use, and enough read ahead to keep a disk busy while resident weights are in use
_WORTH_A_DRAFT = 0.4  # the share of the weights that would be streamed


@dataclass(frozen=True)
class Candidate:
    """A weight that could be streamed, with what it would then take."""

    size: int  # resident
    slot: int  # its stored bytes
    work: int  # to put it together, if it is not used as stored
    is_lookup: bool = False  # only ever read by the row, which needs no buffer
    is_routed: bool = False  # a stack of experts, of which a token needs few; `slot` and `work` are for one
    is_sparse: bool = False  # read by its active neurons, so it never stays whole

    @property
    def is_cached(self) -> bool:
        return self.is_routed or self.is_sparse


@dataclass(frozen=True)
class Plan:
    resident: frozenset[int]  # indices of candidates
    slots: int = 0
    slot_size: int = 0
    work_size: int = 0
    cache_size: int = 0  # for the experts or neurons that are chosen most
    draft_bits: int = 0  # of the low-bit copy of the streamed matrices, if there is one
    draft_size: int = 0

    @property
    def buffers(self) -> int:
        return self.slots * self.slot_size + self.work_size + self.cache_size


def make_plan(candidates: Sequence[Candidate], fixed: int, budget: int) -> Plan:
    """`fixed` bytes always stay: vectors and buffers, which are too small to be worth a trip."""
    room, everything = budget - fixed, frozenset(range(len(candidates)))
    whole = math.inf if any(c.is_sparse for c in candidates) else sum(c.size for c in candidates)
    if whole <= room:
        return Plan(everything)

    def smallest(resident: frozenset[int]) -> Plan:
        streamed = [candidates[i] for i in everything - resident] or [Candidate(0, 0, 0)]
        streamed = [c for c in streamed if not c.is_lookup] or streamed
        return Plan(resident, 1, max(c.slot for c in streamed), max(c.work for c in streamed))

    def needs(plan: Plan) -> int:
        return plan.buffers + sum(candidates[i].size for i in plan.resident)

    # A slot is as large as the largest streamed weight, so outsize ones (the unembedding) stay if they can.
    counts = Counter(c.size for c in candidates if not c.is_routed)
    usual = max((size for size, count in counts.items() if count > 2), default=0)
    largest = sorted(
        (i for i, c in enumerate(candidates) if c.size > usual and not c.is_lookup and not c.is_cached),
        key=lambda i: -candidates[i].size,
    )
    options = [smallest(frozenset(largest[:count])) for count in range(len(largest) + 1)]
    fitting = [plan for plan in options if needs(plan) <= room]
    if not fitting:
        least = fixed + min(*map(needs, options), whole)
        raise ValueError(
            f"A budget of {budget:,} bytes is too small for this model. The least that would do is memory={least} "
            f"({least / 1e6:,.1f} MB): its vectors and buffers, and room for its largest weight."
        )
    plan = fitting[-1]
    most = MOST_SLOTS - any(c.is_sparse for c in candidates)  # active neurons pass through none, and need the room
    slots = min(most, 1 + (room - needs(plan)) // max(plan.slot_size, 1))
    room -= needs(plan) + (slots - 1) * plan.slot_size

    dense = frozenset(i for i in everything if not candidates[i].is_cached)  # every token needs these, so they go first
    resident, by_size = set(plan.resident), defaultdict[int, list[int]](list)
    for i in sorted(dense - plan.resident):
        if not candidates[i].is_lookup:
            by_size[candidates[i].size].append(i)
    # Each trip has a cost of its own, so the small ones stay first. Of the size that fits only in part, those that stay
    # are spread evenly, so that the link never idles through a long run of them.
    for size, alike in sorted(by_size.items()):
        count = min(len(alike), room // size)
        resident.update(alike[(2 * step + 1) * len(alike) // (2 * count)] for step in range(count))
        room -= count * size
    # A token reads one row of a lookup table, so those stay only with room that no cache can use.
    cached = sum(c.size + ALIGNMENT for c in candidates if c.is_cached)
    for i in sorted(dense):
        if candidates[i].is_lookup and candidates[i].size <= room - cached:
            resident.add(i)
            room -= candidates[i].size
    return Plan(frozenset(resident), slots, plan.slot_size, plan.work_size, min(room, cached))


def with_draft(
    plain: Plan, candidates: Sequence[Candidate], draft_size: Callable[[int, int], int], plan: Callable[[int], Plan]
) -> Plan:
    """A plan with room for a low-bit copy of all that it streams, if `plain` streams much and there is such a plan.

    `draft_size(index, bits)` is a candidate's copy, and `plan(reserved)` leaves so many bytes free.
    """

    def streamed(option: Plan) -> list[int]:
        return [i for i, candidate in enumerate(candidates) if i not in option.resident and not candidate.is_lookup]

    total = sum(candidate.size for candidate in candidates)
    for bits in (8, 4) if sum(candidates[i].size for i in streamed(plain)) > _WORTH_A_DRAFT * total else ():
        option, reserved = plain, 0
        with suppress(ValueError):
            # Room for the copy pushes more weights out, which makes the copy larger.
            while (needed := sum(draft_size(i, bits) for i in streamed(option))) > reserved:
                option = plan(reserved := needed)
            if option.slots > 1:
                return replace(option, draft_bits=bits, draft_size=needed)
    return plain
