"""What callers rely on beyond the values: their own framework, one compilation, and errors that name the cause."""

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
    "other is float32, but input is bfloat16": lambda: ops.matmul(ones(2, 2), ones(2, 2).float()),
    "input is float64": lambda: ops.softmax(ones(2).double()),
    "input must be a PyTorch, JAX or NumPy array, not list": lambda: ops.softmax([1.0]),
    r"inner sizes must be equal, but input is \[2, 3\]": lambda: ops.matmul(ones(2, 3), ones(2, 3)),
    "batch axes must broadcast": lambda: ops.matmul(ones(2, 1, 1), ones(3, 1, 1)),
    "activation is one of relu": lambda: ops.matmul(ones(1, 1), ones(1, 1), activation="tanh"),
    "both weights": lambda: ops.gated_matmul(ones(2, 8), ones(4, 8), ones(5, 8)),
    "a scale covers": lambda: ops.scaled_matmul(*ones(2, 4, 4).to(torch.float8_e4m3fn), *ones(2, 2, 2).float()),
    "an offset for each group": lambda: ops.grouped_matmul(ones(4, 4), ones(2, 4, 4), offs=ones(3, dtype=NUMBER)),
    r"must be, \[3\]": lambda: ops.rms_norm(ones(2, 3), 3, ones(4)),
    "dim=2 must be an axis": lambda: ops.softmax(ones(2, 2), dim=2),
    "target is bfloat16": lambda: ops.cross_entropy(ones(2, 2), ones(2)),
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


def test_a_bad_number_in_a_tensor_stops_the_kernel():
    with pytest.raises(smalti.SmaltiError, match="neither a class nor ignore_index"):
        ops.cross_entropy(ones(2, 64), torch.tensor([0, 64], dtype=NUMBER))
    with pytest.raises(smalti.SmaltiError, match="add up to more than there is"):
        ops.attention(HEADS, HEADS, HEADS, key_lengths=torch.tensor([5]))
