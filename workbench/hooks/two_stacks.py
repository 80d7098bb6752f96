"""Which tokens a hook is told of in an encoder-decoder model, where one pass covers two sequences."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..anatomy.models import is_encoder_decoder, transformer_in
from ..variables.variable import Point
from .passes import Pass
from .tokens import History, Tokens, by_name, first_input, for_each_row, tokens_of_call


def has_two_stacks(model: nn.Module) -> bool:
    """An encoder or a decoder that is called on its own has the config of the whole, and one stack."""
    transformer = transformer_in(model)
    return is_encoder_decoder(model) and transformer not in (transformer.get_encoder(), transformer.get_decoder())


class TwoStacks:
    """Gives a pass the encoder's tokens while the encoder runs, and the decoder's from then on.

    The projections of cross-attention lie in the decoder, but have a row for each of the encoder's tokens.
    `history` is the decoder's, once that has run.
    """

    def __init__(self, run: Pass, generation: History | None, tokenizer: Any) -> None:
        self._run, self._generation = weakref.proxy(run), generation  # its taps hold this object
        self._tokenizer = tokenizer
        self._source: Tokens | None = None
        self._of_decoder: dict[str, Any] = {}
        self.history = History(run.tokens.mask)
        transformer, paths = transformer_in(run.model), {module: path for path, module in run.model.named_modules()}
        run.taps.wrappers |= {site.path: partial(self._hooked, point) for point, site in run.wiring.sites.items()}
        run.taps.wrappers[paths[transformer.get_encoder()]] = self._encode
        run.taps.wrappers[paths[transformer.get_decoder()]] = self._decode

    def _encode(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._run.tokens = self._source = tokens_of_call(args, by_name(forward, args, kwargs), None, self._tokenizer)[0]
        return forward(*args, **kwargs)

    def _decode(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        generation, self._of_decoder = self._generation, by_name(forward, args, kwargs)
        if generation is not None and generation.decoder is None:
            given = first_input(args, kwargs)
            start = torch.ones(
                len(generation.prompt_mask), 1 if given is None else given.shape[1], dtype=torch.bool, device="cpu"
            )
            generation.decoder = History(start, samples=generation.samples)
        tokens, self.history = tokens_of_call(args, self._of_decoder, generation and generation.decoder)
        # All that the decoder reads after its start token is the reply.
        self._run.tokens = replace(tokens, reply_starts=torch.ones_like(tokens.reply_starts), wordings=None)
        return forward(*args, **kwargs)

    def _hooked(self, point: Point, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        encoded = self._of_decoder.get("encoder_hidden_states")
        if encoded is not None and args and args[0] is encoded:
            self._run.other_tokens[point] = self._source or self._encoded_earlier(encoded)
        return forward(*args, **kwargs)

    def _encoded_earlier(self, encoded: Tensor) -> Tokens:
        generation, mask = self._generation, self._of_decoder.get("encoder_attention_mask")
        ids = None if generation is None else generation.prompt_ids
        given = encoded if ids is None else for_each_row(ids, encoded)
        return tokens_of_call((given,), {"attention_mask": mask}, generation and replace(generation), self._tokenizer)[
            0
        ]
