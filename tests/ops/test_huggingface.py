import copy
from collections import Counter
from functools import partial

import pytest
import torch
from ops.checking import Place, assert_right
from ops.models import PUBLIC_MODEL, small_model, tokens
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import smalti
from smalti import ops


def rivals(model):
    """On smalti, stock, and stock in float64."""
    return ops.accelerate(copy.deepcopy(model)), model, copy.deepcopy(model).double()


def step(model, given):
    out = model(given, labels=given, use_cache=False)
    out.loss.backward()
    return out.logits.detach(), torch.cat([parameter.grad.flatten() for parameter in model.parameters()]), out.loss


def test_a_public_model_gives_the_same_logits_and_text(monkeypatch):
    monkeypatch.delenv("SMALTI_CC")  # build as users do
    try:
        model = AutoModelForCausalLM.from_pretrained(PUBLIC_MODEL, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    tokenizer = AutoTokenizer.from_pretrained(PUBLIC_MODEL)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    options = {"do_sample": False, "max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    stock = model.generate(**prompt, **options)
    ours = ops.accelerate(model).generate(**prompt, **options, custom_generate=ops.generate)
    assert "Paris" in tokenizer.decode(ours.sequences[0])
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close(ours.logits, stock.logits, atol=2e-4, rtol=0)
    with torch.no_grad():
        torch.testing.assert_close(model(**prompt).logits[:, -1], stock.logits[0], atol=2e-4, rtol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_training_step_runs_on_smalti_alone(place, compiled):
    (ours, *others), given = rivals(small_model(place)), tokens(place, 2, 37)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        *found, loss = step(torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours, given)
    (*bar, _), (*exact, exact_loss) = (step(model, given) for model in others)
    for results in zip(found, bar, exact, strict=True):
        assert_right(*results)
    assert loss.item() == pytest.approx(exact_loss.item(), rel=2e-3)
    stock_work = "aten::mm", "aten::scaled_dot", "aten::_scaled_dot", "aten::silu", "aten::rsqrt", "aten::_log_softmax"
    assert compiled or not [event.key for event in profile.key_averages() if event.key.startswith(stock_work)]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_training_step_with_no_logits(place, compiled):
    (ours, *others), given = rivals(small_model(place)), tokens(place, 2, 37)
    ops.accelerate(ours, keep_logits=False)
    out = (torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours)(given, labels=given)
    out.loss.backward()
    (_, bar, _), (_, exact, exact_loss) = (step(model, given) for model in others)
    assert_right(torch.cat([parameter.grad.flatten() for parameter in ours.parameters()]), bar, exact)
    assert out.loss.item() == pytest.approx(exact_loss.item(), rel=2e-3)
    assert out.logits is None
    assert ours.eval()(given, labels=given).logits is not None


@pytest.mark.parametrize("balances", [False, True])
def test_a_loss_with_experts_and_no_logits(place, balances):
    options = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 8, "router_aux_loss_coef": 0.5}
    stock, given = small_model(place, "qwen3_moe", **options, output_router_logits=balances), tokens(place, 2, 37)
    models = ops.accelerate(copy.deepcopy(stock), keep_logits=False), stock
    ours, theirs = (each(given, given >= 0, labels=given) for each in models)
    assert (type(ours), ours.keys()) == (type(theirs), theirs.keys() - {"logits"})
    assert ours.loss.item() == pytest.approx(theirs.loss.item(), rel=2e-3)


@pytest.mark.parametrize(("kind", "options"), [("mistral", {"sliding_window": 9}), ("qwen2", {}), ("qwen3", {})])
@torch.no_grad()
def test_each_family_with_padding_and_a_cache(place, kind, options):
    given, mask = tokens(place, 2, 21), torch.ones(2, 21, dtype=torch.int64, device=place.device)
    mask[1, :5] = 0

    def logits(model):
        first = model(given[:, :17], mask[:, :17])
        later = [
            model(given[:, a:b], mask[:, :b], past_key_values=first.past_key_values) for a, b in ((17, 20), (20, 21))
        ]
        return torch.cat([out.logits for out in (first, *later)], 1)[mask.bool()]

    assert_right(*map(logits, rivals(small_model(place, kind, **options))))


@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("mistral", {"sliding_window": 9})])
@torch.no_grad()
def test_packed_sequences_do_not_see_each_other(place, kind, options):
    given = tokens(place, 2, 21)
    positions = place.numbers([[*range(13), 0, *range(7)], [*range(21)]], torch.int64)
    models = rivals(small_model(place, kind, **options))
    assert_right(*(model(given, position_ids=positions, use_cache=False).logits for model in models))


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
def test_every_part_is_replaced_and_other_models_stay_stock(place, kind, monkeypatch):
    calls = Counter()

    def counted(name, operation, *arguments, **keywords):
        calls[name] += 1
        return operation(*arguments, **keywords)

    products = "matmul", "gated_matmul", "qkv_matmul", "add_matmul"
    for name in *products, "rms_norm", "add_rms_norm", "rotary", "attention", "cross_entropy":
        monkeypatch.setattr(ops, name, partial(counted, name, getattr(ops, name)))
    stock, given = small_model(place, kind), tokens(place, 1, 9)
    ours = copy.deepcopy(ops.accelerate(ops.accelerate(copy.deepcopy(stock))))
    assert ours.state_dict().keys() == stock.state_dict().keys()
    with torch.no_grad(), torch.device(place.device):
        expected = stock(given, labels=given, output_hidden_states=True)
        assert not calls
        found = ours(given, labels=given, output_hidden_states=True)
    norms = 7 if kind == "qwen3" else 3
    assert calls == {
        "matmul": 9,
        "gated_matmul": 2,
        "rms_norm": norms,
        "add_matmul": 2,
        "add_rms_norm": 2,  # since collecting the states puts a hook on attention
        "rotary": 4,
        "attention": 2,
        "cross_entropy": 1,
    }
    torch.testing.assert_close(found.hidden_states, expected.hidden_states, atol=0.1, rtol=0.02)
    calls.clear()
    ops.accelerate(small_model(place, kind))(given)
    joint = 0 if kind == "qwen2" else 2  # its layers have biases
    assert [calls[name] for name in ("qkv_matmul", "add_matmul", "add_rms_norm")] == [joint, 4, 4]


def test_a_saved_model_loads_as_a_stock_one(tmp_path):
    model = ops.accelerate(small_model(Place("cpu")))
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


@torch.no_grad()
def test_eager_attention_still_gives_its_weights(place):
    given, models = tokens(place, 1, 21), rivals(small_model(place, "mistral", sliding_window=9))
    for model in models:
        model.set_attn_implementation("eager")
    assert_right(*(model(given, output_attentions=True).attentions[1] for model in models))


def test_float32_weights_under_autocast_with_checkpoints(place):
    given, models = tokens(place, 2, 37), rivals(small_model(place).float().train())
    models[0].gradient_checkpointing_enable()
    with torch.autocast(place.device, torch.bfloat16):
        found, bar = [step(model, given)[:2] for model in models[:2]]
    for results in zip(found, bar, step(models[2], given), strict=False):
        assert_right(*results)


def test_another_architecture_is_refused():
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", n_layer=1, n_embd=12, vocab_size=8))
    with pytest.raises(smalti.ArgumentError, match=r"llama, .* not 'gpt2'"):
        ops.accelerate(model)
