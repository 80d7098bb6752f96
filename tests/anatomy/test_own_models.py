"""Models as users really have them."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn

import workbench as wb
from tests.architectures import compare_engine, compare_modules, run
from tests.by_hand import close, variables_by_hand
from tests.tiny import random_ids, small_config, tiny_model

IDS = random_ids(3, 10)
ROWS = [IDS[0], IDS[0, :4], IDS[1, :7]]
VECTOR = torch.linspace(-1, 1, 64)


def with_lora(model):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, lora_dropout=0.1
    )
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt"])
@pytest.mark.parametrize("loaded_first", [True, False])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@torch.no_grad()
def test_lora_reads_as_the_merged_model(kind, loaded_first):
    model = with_lora(wb.load(tiny_model(kind))) if loaded_first else wb.load(with_lora(tiny_model(kind)))
    merged = copy.deepcopy(model).merge_and_unload()
    found, expected = run(model)[1], variables_by_hand(merged, IDS)
    assert found.keys() == expected.keys()
    for point, x in expected.items():
        close(found[point], x, 1e-3)
    assert not any(wb.describe(model).shortcuts.values())
    compare_engine(model)
    pctx = wb.PrecomputeContext(hooks=wb.steer("mlp_residual", VECTOR, 1))
    close(model(IDS, pctx=pctx).logits, wb.load(merged)(IDS, pctx=pctx).logits, 1e-3)
    ours, theirs = (wb.generate(m, ROWS, pctx, "post_act", max_new_tokens=3).activations for m in (model, merged))
    close(ours["post_act"], theirs["post_act"], 1e-3)
    assert torch.equal(
        model.generate(input_ids=IDS, pctx=pctx, max_new_tokens=3), merged.generate(IDS, pctx=pctx, max_new_tokens=3)
    )
    with model.disable_adapter():
        close(run(model)[1]["post_act", 2], variables_by_hand(tiny_model(kind), IDS)["post_act", 2])


def test_a_fine_tune_made_by_trainer_with_hooks_attached(tmp_path):
    model, layers = wb.load(tiny_model("gpt2")), []
    arguments = transformers.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, report_to=[], disable_tqdm=True)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": row, "labels": row, "unused": "x"} for row in IDS]
    )
    with wb.PrecomputeContext(hooks=wb.Hook("attn_residual", lambda x, ctx: layers.append(ctx.layer))).attach(model):
        trainer.train()
    trainer.save_model(tmp_path / "tuned")
    assert layers == [0, 1, 2, 3] * 2
    close(
        wb.capture(wb.load(tmp_path / "tuned"), IDS, "logits")["logits"],
        model.eval()(IDS).logits.flatten(0, 1).detach(),
    )


@pytest.mark.parametrize("kind", ["gpt2", "opt", "bloom"])
def test_in_training_mode_hooks_see_dropout_and_capture_does_not(kind):
    model = tiny_model(kind, **({"hidden_dropout": 0.1} if kind == "bloom" else {})).train()
    found = run(model)[1]
    close(found["pre_block", 1] + found["attn_residual", 1] + found["mlp_residual", 1], found["post_mlp", 1])
    assert (found["mlp_residual", 1] == 0).any()
    acts = wb.capture(model, IDS, "logits")
    assert model.training
    close(acts["logits"], model.eval()(IDS).logits.flatten(0, 1).detach())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "bloom"])
def test_sixteen_bit_weights(kind, dtype):
    exact, model = tiny_model(kind).to(dtype).float(), tiny_model(kind).to(dtype)
    assert wb.describe(model).variables == wb.describe(exact).variables
    assert wb.describe(model).shortcuts == wb.describe(exact).shortcuts
    for variable in ("post_attn", "attn_probs"):
        close(*(wb.capture(m, ROWS, variable, layers=0)[variable] for m in (model, exact)), 0.1)


def test_a_model_spread_by_device_map(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "model")
    places = {f"model.layers.{i}": "disk" if i % 2 else "cpu" for i in range(4)}
    places |= {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "model.norm": "disk", "lm_head": "disk"}
    model = wb.load(tmp_path / "model", device_map=places, offload_folder=tmp_path / "offload")
    assert model.lm_head.weight.is_meta
    with torch.no_grad():
        found = run(model)[1]
    for point, x in variables_by_hand(tiny_model("llama"), IDS).items():
        close(found[point], x)
    assert wb.describe(model).shortcuts["packing"] is None
    compare_engine(model)


@pytest.mark.parametrize("config", [transformers.BertConfig, transformers.RobertaConfig])
@pytest.mark.parametrize("auto", [transformers.AutoModel, transformers.AutoModelForMaskedLM])
@torch.no_grad()
def test_encoders(tmp_path, config, auto):
    auto.from_config(small_config(config, is_decoder=False, initializer_range=0.2)).save_pretrained(tmp_path)
    model = wb.load(tmp_path)
    lacks = {"router_logits", "unreduced_loss"} | ({"logits"} if auto is transformers.AutoModel else set())
    assert wb.describe(model).missing.keys() == lacks
    compare_modules(model, run(model)[1])
    acts = wb.capture(model, ROWS, ["post_mlp", "attn_probs"], layers=2)
    model.set_attn_implementation("eager")
    for sample, row in enumerate(ROWS):
        plain, own = model(row[None], output_hidden_states=True, output_attentions=True), acts.wb.select(sample=sample)
        close(own["post_mlp"][0], plain.hidden_states[3][0])
        close(own["attn_probs"][0, ..., : len(row)], plain.attentions[2][0].transpose(0, 1))


@torch.no_grad()
def test_the_text_decoder_of_a_multimodal_model_with_an_image():
    vision = transformers.CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=small_config(transformers.LlamaConfig), image_token_index=127
    )
    model, ids = transformers.LlavaForConditionalGeneration(config).eval(), IDS.clone()
    ids[:, 1:5], pixels = 127, torch.randn(3, 3, 8, 8)
    assert wb.describe(model).missing.keys() == {"router_logits"}
    states = model(ids, pixel_values=pixels, output_hidden_states=True).hidden_states
    close(run(model, ids=ids, pixel_values=pixels)[1]["post_mlp", 1], states[2])
    lengths = []
    with wb.PrecomputeContext(hooks=wb.Hook("post_mlp", lambda x, _: lengths.append(x.shape[1]), 0)).attach(model):
        model.generate(ids, pixel_values=pixels, max_new_tokens=2)
    assert lengths == [10, 1]
    compare_engine(model)


class MixerBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.channels = nn.Linear(10, 10), nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, x):
        x = x + self.tokens(x.mT).mT
        return x + self.channels(x)


@torch.no_grad()
def test_any_module_by_its_paths():
    model = nn.Sequential(nn.Embedding(128, 16), MixerBlock(), MixerBlock(), nn.Linear(16, 128))
    acts = wb.capture(model, IDS, ["1", "2.tokens"])
    assert acts["1"].dims == ("token", "1_dim0")
    close(acts["1"], model[:2](IDS).flatten(0, 1))
    close(acts["2.tokens"], model[2].tokens(model[:2](IDS).mT).mT.flatten(0, 1))
    with wb.PrecomputeContext(hooks=wb.steer("1", VECTOR[:16], positions=-1)).attach(model):
        steered = model(IDS)
    close(steered, model[2:](model[:2](IDS) + VECTOR[:16] * (torch.arange(10) == 9)[:, None]))
    assert "forward pass on" in wb.describe(model).missing["post_mlp"]
    effect = wb.patch(model, IDS[0], IDS[1], "1", "position", metric=wb.logit(5))
    mixed = torch.where(torch.eye(10).bool()[..., None], model[:2](IDS[:1]), model[:2](IDS[1:2]))
    close(effect[:, 0], model[2:](mixed)[:, -1, 5])


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False),
        peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"]),
        peft.IA3Config(target_modules=["down_proj"], feedforward_modules=["down_proj"], init_ia3_weights=False),
    ],
)
@torch.no_grad()
def test_adapters_are_hooked_from_outside_and_may_be_switched_off(config):
    model = peft.get_peft_model(tiny_model("llama"), config).eval()
    close(run(model)[1]["post_tok_embeddings", None], model.get_input_embeddings()(IDS))
    with model.disable_adapter():
        found = run(model)[1]
    for point, x in variables_by_hand(tiny_model("llama"), IDS).items():
        close(found[point], x)
