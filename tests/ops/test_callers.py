"""What callers rely on beyond the values: their own framework, one compilation, and errors that name the cause."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from ops.checking import Place, assert_right
from torch.nn import functional

import smalti
from smalti import ops
from smalti.kernel.kernel import Kernel

SDPA = functional.scaled_dot_product_attention


def layer(x, gain, weight, gates, ups, cos, sin, labels):
    """Every operation that has a gradient, in a form that any framework can run."""
    batch, length, width = x.shape
    heads = ops.rms_norm(x, width, gain).reshape(batch, length, 1, width).swapaxes(1, 2)
    turned = ops.rotary(heads, cos, sin)
    mixed = ops.attention(turned, turned, heads, is_causal=True).reshape(x.shape)
    hidden = ops.swiglu(ops.gated_matmul(mixed, gates, ups), ops.softmax(ops.layer_norm(mixed, width)))
    logits = ops.matmul(hidden, weight, transpose_other=True)
    return ops.cross_entropy(logits.reshape(batch * length, width), labels.reshape(-1), reduction="none")


def arguments(place, batch, length):
    labels = torch.randint(64, (batch, length), generator=place.generator, dtype=torch.int32).to(place.device)
    weights = [place.random(batch, length, 64), place.random(64), *place.random(3, 64, 64) / 4]
    return [*(each.requires_grad_() for each in weights), *place.random(2, length, 64), labels]


def train(function, given):
    out = function(*given)
    return out.detach(), *torch.autograd.grad(out, given[:5], torch.ones_like(out))


def as_jax(tensor):
    device = jax.devices("gpu" if tensor.is_cuda else "cpu")[0]
    values = jnp.asarray(tensor.detach().cpu().float().numpy(), str(tensor.dtype).removeprefix("torch."))
    return jax.device_put(values, device)


def test_jax_gets_the_same_results_and_gradients_as_torch(place):
    given = arguments(place, 2, 19)

    def both_passes(*arrays):
        out, pull = jax.vjp(lambda *weights: layer(*weights, *arrays[5:]), *arrays[:5])
        return out, *pull(jnp.ones_like(out))

    arrays = list(map(as_jax, given))
    with jax.default_device(next(iter(arrays[0].devices()))):
        found = jax.jit(both_passes)(*arrays)
    for ours, expected in zip(found, train(layer, given), strict=True):
        distance = np.linalg.norm(np.float32(ours) - expected.float().cpu().numpy())
        assert distance <= 0.01 * expected.float().norm()


def test_jax_differentiates_groups_and_the_fusions_as_torch_does(place):
    def loss(x, experts, weight, offs, labels):
        normal, x = ops.add_rms_norm(x, None, weight[0])
        x = x + sum(ops.qkv_matmul(normal, weight[:64], *experts))
        return ops.linear_cross_entropy(ops.grouped_matmul(x, experts, offs=offs), weight, labels)

    leaves = [place.random(*shape).div(4).requires_grad_() for shape in ((9, 64), (2, 64, 64), (264, 64))]
    given = *leaves, place.numbers([4, 9]), place.numbers([0, 263, 7, -100, 256, 1, 2, 3, 4])
    arrays = list(map(as_jax, given))
    with jax.default_device(next(iter(arrays[0].devices()))):
        found = jax.jit(jax.grad(loss, (0, 1, 2)))(*arrays)
    for ours, expected in zip(found, torch.autograd.grad(loss(*given), leaves), strict=True):
        assert np.linalg.norm(np.float32(ours) - expected.float().cpu().numpy()) <= 0.01 * expected.float().norm()


def test_numpy_arrays_give_numpy_arrays():
    given = arguments(Place("cpu"), 2, 19)
    found = layer(*(np.asarray(as_jax(tensor)) for tensor in given))
    assert isinstance(found, np.ndarray)
    np.testing.assert_array_equal(np.float32(found), layer(*given).detach().float())


def test_a_new_length_or_batch_compiles_nothing(place, monkeypatch):
    train(layer, arguments(place, 2, 19))
    monkeypatch.setattr(Kernel, "__init__", lambda _, program, options: pytest.fail(f"{program.name} was traced again"))
    for batch, length in (1, 1), (3, 64), (1, 301), (0, 5), (2, 0):
        assert train(layer, arguments(place, batch, length))[0].shape == (batch * length,)


def test_one_compiled_graph_serves_all_lengths(place):
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch, length in (5, 19), (7, 40):
        given = arguments(place, batch, length)
        with torch.compiler.set_stance("default" if batch == 5 else "fail_on_recompile"):
            assert torch.equal(compiled(*given), layer(*given))


def test_padding_may_hold_anything_under_jax(place):
    inputs = place.random(1, 2, 20, 64), *place.random(2, 1, 1, 20, 64)
    exact = [each[:, :, :12].double().requires_grad_() for each in inputs]
    out = SDPA(*exact, is_causal=True, enable_gqa=True)
    expected = out.detach(), *torch.autograd.grad(out, exact, exact[0].detach())
    for tensor in inputs:
        tensor[:, :, 12:] = torch.nan

    def both_passes(lengths, *arrays):
        options = {"is_causal": True, "enable_gqa": True, "query_lengths": lengths, "key_lengths": lengths}
        out, pull = jax.vjp(partial(ops.attention, **options), *arrays)
        return out, *pull(arrays[0])

    arrays = list(map(as_jax, inputs))
    with jax.default_device(next(iter(arrays[0].devices()))):
        found = jax.jit(partial(both_passes, np.array([12])))(*arrays)
    for ours, right in zip(map(np.float64, found), expected, strict=True):
        assert np.linalg.norm(ours[:, :, :12] - right.cpu().numpy()) <= 0.01 * right.norm()
        assert not ours[:, :, 12:].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_torchs_dtypes_and_values(place, dtype):
    x, weight = place.random(2, 1, 19, 64, dtype=dtype), place.random(64, 64, dtype=torch.float32)
    labels, gain = torch.arange(38, device=place.device, dtype=torch.int64), weight[0].to(dtype)
    pairs = [
        (partial(ops.matmul, x, weight.T), partial(functional.linear, x, weight)),
        (partial(ops.gated_matmul, x, weight, weight), lambda: functional.silu(x @ weight.T) * (x @ weight.T)),
        (partial(ops.swiglu, x, x.float()), lambda: functional.silu(x) * x.float()),
        (partial(ops.attention, x, x, x.float(), None, 0, True), partial(SDPA, x, x, x.float(), None, 0, True)),
        *(
            (partial(getattr(ops, name), *given), partial(getattr(functional, name), *given))
            for name, given in {
                "rms_norm": (x, (64,), gain),
                "layer_norm": (x, (64,)),
                "softmax": (x, -1),
                "cross_entropy": (x.view(38, 64), labels, weight[0].abs()),
            }.items()
        ),
    ]
    with torch.autocast(place.device, torch.bfloat16):
        for ours, theirs in pairs:
            torch.testing.assert_close(ours(), theirs(), rtol=0.03, atol=0.03)


def test_targets_may_be_bytes(place):
    logits, weight = place.random(3, 200, dtype=torch.float32), place.random(200, dtype=torch.float32).abs()
    labels = torch.tensor([156, 0, 199], device=place.device)  # 156 is the byte of ignore_index
    expected = functional.cross_entropy(logits, labels, weight)
    torch.testing.assert_close(ops.cross_entropy(logits, labels.to(torch.uint8), weight), expected)


def test_a_second_derivative_is_refused_and_never_zero(place):
    gate, weight = place.random(2, 19, 64).requires_grad_(), place.random(64, 64)
    (slope,) = torch.autograd.grad(ops.gated_matmul(gate, weight, weight).sum(), gate, create_graph=True)
    with pytest.raises(smalti.SmaltiError, match="needs a backward"):
        (slope.sum() + gate.sum()).backward()


def test_torch_func_gives_a_gradient_for_each_item(place):
    gates, ups = place.random(2, 3, 4, 8)
    found = torch.func.vmap(torch.func.grad(lambda gate, up: ops.swiglu(gate, up).sum()))(gates, ups)
    assert torch.equal(found, *torch.autograd.grad(ops.swiglu(gates.requires_grad_(), ups).sum(), gates))


def test_a_result_can_be_changed_in_place(place):
    gate, up = place.random(2, 4, 8)
    place.compare(lambda a, b: ops.swiglu(a, b).mul_(2), lambda a, b: functional.silu(a) * b * 2, gate, up)


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["ieee", "tf32"])
def test_float32_follows_torchs_setting(setting, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", setting)
    left, right = Place("cuda").random(2, 256, 256, dtype=torch.float32)
    for other in right, right.T:
        found, exact = ops.matmul(left, other), left.double() @ other.double()
        assert_right(found, left @ other, exact)
        assert ((found - exact).norm() > 1e-5 * exact.norm()) == (setting == "tf32")


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


HEADS, NUMBER = ones(1, 2, 4, 64), torch.int32
MISTAKES = {
    "at least one class": lambda: ops.linear_cross_entropy(ones(2, 8), ones(0, 8), torch.tensor([0, 0])),
    "out_dtype is for fp8": lambda: ops.grouped_matmul(
        ones(4, 8), ones(1, 8, 8), offs=torch.tensor([4]), out_dtype="float32"
    ),
    "other is float32, but input is bfloat16": lambda: ops.matmul(ones(2, 2), ones(2, 2).float()),
    "input is float64": lambda: ops.softmax(ones(2).double()),
    "input must be a PyTorch, JAX or NumPy array, not list": lambda: ops.softmax([1.0]),
    r"inner sizes must be equal, but input is \[2, 3\]": lambda: ops.matmul(ones(2, 3), ones(2, 3)),
    "batch axes must broadcast": lambda: ops.matmul(ones(2, 1, 1), ones(3, 1, 1)),
    "activation is one of relu": lambda: ops.matmul(ones(1, 1), ones(1, 1), activation="tanh"),
    "both weights": lambda: ops.gated_matmul(ones(2, 8), ones(4, 8), ones(5, 8)),
    "each weight": lambda: ops.qkv_matmul(ones(2, 8), ones(4, 8), ones(4, 8), ones(4, 7)),
    "a scale covers": lambda: ops.scaled_matmul(*ones(2, 4, 4).to(torch.float8_e4m3fn), *ones(2, 2, 2).float()),
    "an offset for each group": lambda: ops.grouped_matmul(ones(4, 4), ones(2, 4, 4), offs=ones(3, dtype=NUMBER)),
    r"must be, \[3\]": lambda: ops.rms_norm(ones(2, 3), 3, ones(4)),
    "dim=2 must be an axis": lambda: ops.softmax(ones(2, 2), dim=2),
    "target is bfloat16": lambda: ops.cross_entropy(ones(2, 2), ones(2)),
    "cannot hold an ignore_index": lambda: ops.cross_entropy(ones(2, 2), ones(2, dtype=NUMBER), ignore_index=2**32),
    "whole numbers from -1 up": lambda: ops.attention(HEADS, HEADS, HEADS, window_size=(2.5, 0)),
    "window_size must be a pair, not 3": lambda: ops.attention(HEADS, HEADS, HEADS, window_size=3),
    "other must be a PyTorch, JAX or NumPy array, not NoneType": lambda: ops.matmul(ones(2, 2), None),
    "top_p must be a number, not None": lambda: ops.sample(ones(2), top_p=None),
    "temperature must be a number, not an array": lambda: ops.sample(ones(2, 2), temperature=ones(2)),
    "dim must be a whole number": lambda: ops.softmax(ones(2), None),
    "one shape": lambda: ops.swiglu(ones(2), ones(3)),
    "no dropout": lambda: ops.attention(HEADS, HEADS, HEADS, dropout_p=0.1),
    "enable_gqa=True": lambda: ops.attention(ones(1, 4, 4, 64), HEADS, HEADS),
    "width is from 1 to 256": lambda: ops.attention(*ones(3, 1, 1, 1, 264)),
    "attn_mask must broadcast": lambda: ops.attention(HEADS, HEADS, HEADS, ones(3, 4)),
    "no gradient for attn_mask": lambda: ops.attention(HEADS, HEADS, HEADS, ones(4, 4).requires_grad_()),
    "lengths must be": lambda: ops.attention(HEADS, HEADS, HEADS, key_lengths=ones(2, dtype=NUMBER)),
    "input's length": lambda: ops.rotary(HEADS, ones(5, 64), ones(5, 64)),
    "page_table must be": lambda: ops.decode_attention(ones(1, 4, 64), HEADS, HEADS, *ones(2, 1, dtype=NUMBER)),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_named(cause):
    with pytest.raises(smalti.ArgumentError, match=cause):
        MISTAKES[cause]()


def attend(**lengths):
    return ops.attention(HEADS, HEADS, HEADS, **{name: torch.tensor(each) for name, each in lengths.items()})


def decode(table, length):
    cache = ones(4, 16, 1, 128)
    return ops.decode_attention(
        ones(1, 4, 128), cache, cache, torch.tensor([table]), torch.tensor([length], dtype=NUMBER)
    )


def by_groups(*ends):
    return ops.grouped_matmul(ones(4, 8), ones(2, 8, 8).mT, offs=torch.tensor(ends))


BAD_NUMBERS = [
    ("neither a class", partial(ops.linear_cross_entropy, ones(1, 64), ones(8, 64), torch.tensor([2**32]))),
    *(("neither a class", partial(ops.cross_entropy, ones(1, 96), torch.tensor([each]))) for each in (96, -1, 2**32)),
    *(("lengths are negative, or add", partial(attend, key_lengths=[each])) for each in (5, -1, 2**32 + 2)),
    (
        "lengths are negative, or add",
        partial(attend, query_lengths=[[2, 2**63 - 1, 2**63 - 1]], key_lengths=[[1, 1, 1]]),
    ),
    *(("page in use is outside", partial(decode, [0, each], 17)) for each in (-1, 4, 2**32)),
    *(("length is negative, or too long", partial(decode, [0, 1], each)) for each in (-1, 33)),
    *(("offs must rise", partial(by_groups, *each)) for each in ((3, 2), (-1, 4), (2, 5), (2, 2**32 + 4))),
]


@pytest.mark.parametrize(("cause", "call"), BAD_NUMBERS)
def test_a_bad_number_in_a_tensor_stops_the_kernel(cause, call):
    with pytest.raises(smalti.SmaltiError, match=cause):
        call()


@pytest.mark.simulated("sm_90a")
def test_another_librarys_memory_may_start_anywhere(place):
    padded = torch.randn(1 + 2 * 64, device=place.device)
    rows = torch.from_dlpack(padded[1:].view(2, 64))
    torch.testing.assert_close(ops.softmax(rows), rows.softmax(-1))


def test_three_axes_may_start_with_grouped_heads(place):
    query, key = (torch.randn(heads, 5, 8, device=place.device) for heads in (4, 2))
    expected = SDPA(query, key, key, enable_gqa=True)
    torch.testing.assert_close(ops.attention(query, key, key, enable_gqa=True), expected)
