"""Which tokens a span or a role means, for tokenizers and templates of several kinds."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

import workbench as wb
from tests.serving.served import small_model, small_tokenizer
from workbench.inputs.samples import Inputs, Prompts
from workbench.inputs.token_text import TokenTexts
from workbench.variables.selection import Positions

MODEL = small_model()
TURNS = [("system", "Be brief."), ("user", "0 or a?"), ("assistant", "a 0"), ("user", "user"), ("assistant", "Où a")]
CHAT = [{"role": role, "content": content} for role, content in TURNS]
TEMPLATES = {
    "trimming": "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content | trim }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}",
    "system inside the first turn": "{% set has = messages[0].role == 'system' %}"
    "{% for m in messages[1 if has else 0:] %}{% if m.role == 'user' %}<s>[INST]"
    "{% if has and loop.first %}<<SYS>>{{ messages[0].content }}<</SYS>>{% endif %}{{ m.content }}[/INST]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
    "other names": "{% for m in messages %}<turn>{{ {'user': 'Q', 'assistant': 'A'}.get(m.role, '') }}:{{ m.content }}"
    "</s>{% endfor %}{% if add_generation_prompt %}<turn>A:<think>{% endif %}",
}


def rows_of(prompts, model=MODEL, kind=Inputs, **options):
    return [sample.row for sample in kind(model, prompts, **options)]


def texts_of(span, prompts, model=MODEL, **options):
    rows = rows_of(prompts, model, **options)
    return [model.tokenizer.decode(row.ids[Positions.of(span).indices_in(row)]) for row in rows]


def with_tokenizer(tokenizer):
    model = small_model()
    model.tokenizer = tokenizer
    return model


def test_the_tokens_that_gpt2_has_for_a_name(gpt2):
    (row,) = rows_of("The Space Needle is in downtown", gpt2)
    found = {
        "Space Needle": [1, 2, 3],
        " Space Needle": [1, 2, 3],
        "The": [0],
        "eed": [2],
        "le is": [3, 4],
        "downtown": [6],
    }
    assert {text: Positions.of(wb.span(text)).indices_in(row).tolist() for text in found} == found
    assert Positions.of(wb.span("Space Needle")[-1]).one_in(row) == 3
    assert Positions.of(wb.span("Space Needle")[1:][0]).one_in(row) == 2
    assert Positions.of(wb.span("Space Needle")[::2]).indices_in(row).tolist() == [1, 3]


@given(st.text("the a.\né€😀", min_size=1, max_size=14), st.data())
def test_a_span_is_the_tokens_that_hold_its_bytes(text, data):
    start = data.draw(st.integers(0, len(text) - 1))
    stop = data.draw(st.integers(start + 1, len(text)))
    occurrence = sum(text.startswith(text[start:stop], at) for at in range(start))
    positions = Positions.of(wb.span(text[start:stop], occurrence=occurrence))
    tokenizer = MODEL.tokenizer
    merged = tokenizer(text, add_special_tokens=False).input_ids
    # Tokens that the tokenizer would not make have no offsets, and are decoded one by one.
    bytewise = tokenizer.convert_tokens_to_ids(list("".join(tokenizer.convert_ids_to_tokens(merged))))
    for prompt, ids, first in ((text, merged, 1), (merged, merged, 0), (bytewise, bytewise, 0)):
        # Each letter of a byte-level token is one byte.
        owners = np.repeat(np.arange(len(ids)), [len(token) for token in tokenizer.convert_ids_to_tokens(ids)])
        expected = np.unique(owners[len(text[:start].encode()) : len(text[:stop].encode())]) + first
        assert positions.indices_in(rows_of([prompt])[0]).tolist() == expected.tolist()
        labels = TokenTexts(tokenizer)(np.array(ids))
        assert positions.given.among_labels(labels, 0).tolist() == (expected - first).tolist()


def test_spaces_that_a_tokenizer_trims_from_its_offsets_count():
    tokenizer = small_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    assert texts_of(wb.span("x  y"), "ax  yb", with_tokenizer(tokenizer)) == ["x  y"]
    assert texts_of(wb.span(" y"), "ax yb", with_tokenizer(tokenizer)) == [" y"]


def test_a_tokenizer_that_drops_capitals_and_spaces():
    words = ["[UNK]", "[CLS]", "[SEP]", "the", "space", "need", "##le", "is"]
    inner = Tokenizer(models.WordPiece({word: number for number, word in enumerate(words)}))
    inner.normalizer, inner.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    inner.post_processor, inner.decoder = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1)), decoders.WordPiece()
    model = with_tokenizer(PreTrainedTokenizerFast(tokenizer_object=inner, cls_token="[CLS]", sep_token="[SEP]"))
    text = "The Space Needle is"
    assert texts_of(wb.span("Space Needle"), [text, model.tokenizer(text)], model) == ["space needle"] * 2
    assert texts_of(wb.span("The"), text, model) == ["the"]
    with pytest.raises(ValueError, match="Sample 0 has no token for the span ' '"):
        texts_of(wb.span(" "), "The Space", model)


def test_ids_that_a_sentencepiece_tokenizer_would_not_make():
    pieces = ["<s>", "▁", "▁a", "a", "b", "<0xC3>", "<0xA9>"]
    inner = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    inner.decoder = decoders.Sequence(steps)
    (row,) = rows_of([[2, 1, 3, 5, 6, 5, 6, 1, 4, 2]], with_tokenizer(PreTrainedTokenizerFast(tokenizer_object=inner)))
    found = {"a aéé b a": list(range(10)), "aé": [2, 3, 4], "é b": [5, 6, 7, 8], "b a": [8, 9]}
    assert {text: Positions.of(wb.span(text)).indices_in(row).tolist() for text in found} == found


def test_a_column_gives_each_sample_its_text_by_order():
    table = pd.DataFrame({"text": ["I am Bo", "Alice is"], "name": ["Bo", "Alice"]}, index=[7, 0])
    assert texts_of(wb.span(table.name), table) == ["Bo", "Alice"]
    assert texts_of(wb.span(table.name.to_numpy(str))[-1], table) == ["o", "e"]


@pytest.mark.parametrize(
    ("span", "options", "message"),
    [
        (wb.span("Bo"), {}, "Sample 2 does not contain the span 'Bo'. Its text is 'xxx'"),
        (wb.span(["Bo", "Bo", "xx"]), {}, "Sample 2 contains the span 'xx' 2 times"),
        (wb.span(["Bo", "Bo"]), {}, "Sample 2 has no text in span"),
        (wb.span("Bo", occurrence=1), {}, "Sample 0 has no occurrence 1 of the span 'Bo'"),
        (wb.span("Bo")[2], {}, r"Sample 0 has no \[2\] among the 2 tokens of span\('Bo'\)"),
        (wb.span("Bo")[-3], {}, r"Sample 0 has no \[-3\]"),
        (wb.span("Bo")[2:], {}, r"Sample 0 has no \[2:\]"),
        (wb.span("Bo"), {"max_length": 4}, "Sample 1 is cut to 4 tokens"),
        (wb.role("user"), {}, "Sample 0 is no chat"),
    ],
)
def test_an_error_names_the_sample(span, options, message):
    with pytest.raises(ValueError, match=message):
        texts_of(span, ["Bo is", "a Bo", "xxx"], **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: wb.span(""), "must not be empty"),
        (lambda: wb.span([]), "is empty"),
        (lambda: wb.span(pd.Series(["a", None])), "that of sample 1 is"),
        (lambda: wb.span({"a", "b"}), "A span is a text"),
        (lambda: wb.span("a", occurrence=True), "`occurrence` takes an integer"),
        (lambda: wb.span("a")[[0, 1]], "index takes an integer"),
        (lambda: wb.span("a")[::-1], "must step forward"),
        (lambda: list(wb.span("a")), "not iterable"),
        (lambda: wb.role(["user"]), "A role is a name"),
        (lambda: Positions.of("Paris"), r"pass wb.span\('Paris'\)"),
        (lambda: Positions.of({"role": "user", "occurrence": 1}), "has the keys"),
        (lambda: Positions.of({"span": "a", "index": [[1]]}), "index takes an integer"),
        (lambda: Positions.of(wb.span("ab")).one_in(rows_of("ab")[0]), r"is 2 in sample 0. Choose one"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    "span", [wb.span("it's"), wb.span(["a", "b"], occurrence=-1)[1:][0], wb.role("user")[:-1:2], wb.role("tool")[-1]]
)
def test_a_span_comes_back_from_its_code_its_json_and_its_pickle(span):
    copies = [
        eval(repr(span), {"span": wb.span, "role": wb.role}),
        Positions.of(json.loads(json.dumps(Positions.of(span).plain))).given,
        pickle.loads(pickle.dumps(span)),
    ]
    assert {span, *copies} == {span}


def test_many_texts_have_a_short_repr_that_tells_them_apart():
    first, second = (repr(wb.span(["a"] * 999 + [last])) for last in "ab")
    assert first != second
    assert len(first) < 50


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("turns", [slice(0, 5), slice(0, 4), slice(1, 2), slice(1, 3)], ids=str)
def test_a_role_is_what_its_turns_say_as_messages_text_or_ids(template, turns):
    model, chat = with_tokenizer(small_tokenizer()), CHAT[turns]
    model.tokenizer.chat_template = TEMPLATES[template]
    text = model.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=chat[-1]["role"] == "user")
    forms = [chat, text, rows_of([chat], model)[0].ids]
    for role in {turn["role"] for turn in chat}:
        said = "".join(turn["content"] for turn in chat if turn["role"] == role)
        assert texts_of(wb.role(role), forms, model) == [said] * 3
    assert texts_of(wb.role("user")[-1], forms, model) == [("r" if turns.stop > 3 else "?")] * 3


@pytest.mark.parametrize(("change", "said"), [("trim", "0 or aa"), ("upper", " 0 OR A\nA"), ("string", " 0 or a\na")])
def test_a_template_may_change_what_a_turn_says(change, said):
    model = with_tokenizer(small_tokenizer())
    model.tokenizer.chat_template = TEMPLATES["trimming"].replace("trim", change)
    chat = [{"role": "user", "content": " 0 or a\n"}, CHAT[2], {"role": "user", "content": "a"}]
    assert texts_of(wb.role("user"), [chat], model) == [said]


def test_a_rendered_chat_that_may_be_read_in_two_ways_is_refused():
    model, chat = with_tokenizer(small_tokenizer()), [{"role": "user", "content": "One|two"}]
    model.tokenizer.chat_template = TEMPLATES["system inside the first turn"].replace("<<SYS>>", "")
    model.tokenizer.chat_template = model.tokenizer.chat_template.replace("<</SYS>>", "|")
    assert texts_of(wb.role("user"), [chat], model) == ["One|two"]
    with pytest.raises(ValueError, match="Sample 0 is no chat whose turns can be told apart"):
        texts_of(wb.role("user"), "<s>[INST]One|two[/INST]", model)


def test_roles_in_a_real_template(smollm):
    chat = [{"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "Blue, I think"}]
    for kind in (Inputs, Prompts):
        forms = [chat, rows_of([chat], smollm, kind)[0].ids]
        assert texts_of(wb.role("user"), forms, smollm, kind=kind) == ["Name a colour."] * 2
        assert texts_of(wb.role("assistant"), forms, smollm, kind=kind) == ["Blue, I think"] * 2
    with pytest.raises(ValueError, match=r"Sample 0 has no words in a turn of role\('system'\)"):
        texts_of(wb.role("system"), [chat], smollm)


def test_what_follows_a_prompt_is_the_assistants_and_in_no_span():
    (row,) = rows_of([CHAT[:2]])
    longer, count = row.followed_by([9, 9]), len(row.ids)
    assert Positions.of(wb.role("assistant")).indices_in(longer).tolist() == [count, count + 1]
    for given_ in (wb.role("user"), wb.span("brief"), -1, "prompt"):
        assert Positions.of(given_).indices_in(longer).tolist() == Positions.of(given_).indices_in(row).tolist()
    with pytest.raises(ValueError, match="Sample 0 has no words"):
        Positions.of(wb.role("assistant")).in_row(row)


def test_a_row_does_not_take_the_tokenizer_along():
    assert len(pickle.dumps(rows_of("Bo is")[0])) < 1000
