import copy

import pytest
import torch
from ops.checking import assert_right
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import smalti
from smalti import ops

PUBLIC_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}


def small_model(place, kind="llama", **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES, **HEADS, initializer_range=0.1, **options)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(place.device)


def rivals(model):
    """On smalti, stock, and stock in float64."""
    return ops.accelerate(copy.deepcopy(model)), model, copy.deepcopy(model).double()


def tokens(place, *shape):
    return torch.randint(SIZES["vocab_size"], shape, generator=place.generator).to(place.device)


def step(model, given):
    out = model(given, labels=given, use_cache=False)
    out.loss.backward()
    return out.logits.detach(), torch.cat([parameter.grad.flatten() for parameter in model.parameters()]), out.loss


def test_a_public_model_gives_the_same_logits_and_text():
    try:
        model = AutoModelForCausalLM.from_pretrained(PUBLIC_MODEL, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    tokenizer = AutoTokenizer.from_pretrained(PUBLIC_MODEL)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    options = {"do_sample": False, "max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    stock = model.generate(**prompt, **options)
    ours = ops.accelerate(model).generate(**prompt, **options)
    assert "Paris" in tokenizer.decode(ours.sequences[0])
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close(ours.logits, stock.logits, atol=2e-4, rtol=0)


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


@torch.no_grad()
def test_hooks_still_run_and_other_models_stay_stock(place):
    given, models = tokens(place, 1, 9), rivals(small_model(place))
    before = models[1](given).logits
    assert torch.equal(small_model(place)(given).logits, before)
    assert models[0].state_dict().keys() == models[1].state_dict().keys()
    for model in models:
        model.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, inputs, out: -out)
    assert_right(*(model(given).logits for model in models))


def test_another_architecture_is_refused():
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", n_layer=1, n_embd=12, vocab_size=8))
    with pytest.raises(smalti.ArgumentError, match=r"llama, .* not 'gpt2'"):
        ops.accelerate(model)
