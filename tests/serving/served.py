"""A tiny model whose tokens are mostly single bytes, so that its texts are full of split characters."""

import http.client
import json
import threading
from contextlib import closing
from urllib.parse import urlsplit

import torch
from openai import OpenAI
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

import workbench as wb
from tests.tiny import tiny_model

SPECIAL = ["<pad>", "<s>", "</s>", "<turn>"]
END, TURN = 2, 3
MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("a", "t"), ("Ã", "©"), ("â", "Ĥ"), (".", "Ċ")]
TEMPLATE = (
    "<s>{% for turn in messages %}<turn>{{ turn.role }}: {{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant: {% endif %}"
)
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où est the cat?"}]


def direction(seed):
    return torch.randn(64, generator=torch.Generator().manual_seed(seed))


HOOKS = {
    "steered": [wb.steer("post_mlp", direction(0), layers=1, strength=2.0)],
    "team/halved": wb.Hook("mlp_residual", lambda x, ctx: x * 0.5, layers=2),
}


def small_tokenizer():
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    inner = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, MERGES))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    names = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL, strict=False))
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, extra_special_tokens=["<turn>"], chat_template=TEMPLATE, **names
    )


def small_model(kind="llama"):
    tokenizer = small_tokenizer()
    return wb.load(tiny_model(kind, vocab_size=len(tokenizer)), tokenizer=tokenizer)


def client_of(server):
    return OpenAI(base_url=server.url, api_key=server.token, max_retries=0, timeout=60)


def complete(client, prompt="the cat", model="plain", max_tokens=8, temperature=0, **options):
    return client.completions.create(
        model=model, prompt=prompt, max_tokens=max_tokens, temperature=temperature, **options
    )


def greedy(model, prompt, count, hooks=(), **options):
    """The new ids, by transformers' own `generate`."""
    ids = torch.tensor([model.tokenizer(prompt).input_ids if isinstance(prompt, str) else prompt])
    pctx = wb.PrecomputeContext(hooks=hooks)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, pctx=pctx, **options
    )
    return output[0, ids.shape[1] :].tolist()


def text_of(model, ids):
    return model.tokenizer.decode(ids, skip_special_tokens=True)


def connect(server):
    return http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60)


def send(server, path, body=None, headers=None, method=None):
    """The status and the JSON of the answer, for requests that the `openai` client would not make."""
    headers = {"Authorization": f"Bearer {server.token}"} if headers is None else headers
    body = json.dumps(body) if isinstance(body, dict) else body
    with closing(connect(server)) as connection:
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read(), parse_constant=lambda name: 1 / 0)


class Gate:
    """A hook that holds the model's thread in each pass until the test lets it go on."""

    def __init__(self):
        self.entered, self.opened, self.passes = threading.Event(), threading.Event(), 0
        self.hook = wb.Hook("post_mlp", self._wait, layers=0)

    def _wait(self, x, ctx):
        self.passes += 1
        self.entered.set()
        assert self.opened.wait(60)
