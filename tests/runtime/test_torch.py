"""Kernels as PyTorch's operators."""

import copy
import pickle

import matmul
import numpy as np
import pytest
import torch
from layers import accumulate, axpy, dense, integers, on_each_device, product
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import smalti
import smalti.language as T
from smalti import ArgumentError, SmaltiError
from smalti.runtime.frameworks import libtorch


def tensors(count, *shape, device="cpu"):
    return [torch.tensor(integers(*shape, seed=seed), device=device) for seed in range(count)]


def assert_equal(left, right):
    assert_close(left, right, rtol=0, atol=0)


class Counter:
    """A back end of torch.compile that counts its graphs. Inductor is slow to start, so on the CPU one test uses it."""

    def __init__(self, device):
        self.graphs = 0
        self.backend = torch._dynamo.lookup_backend("aot_eager" if device == "cpu" else "inductor")

    def __call__(self, graph, inputs):
        self.graphs += 1
        return self.backend(graph, inputs)


def compiled(function, device, **keywords):
    return torch.compile(function, fullgraph=True, backend=Counter(device), **keywords)


@on_each_device
@pytest.mark.parametrize("length", [0, 300])
def test_outputs_are_tensors_on_the_same_device(device, length):
    x, y = tensors(2, length, device=device)
    assert_equal(axpy(x, torch.nn.Parameter(y, requires_grad=False), 2), 2 * x + y)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda y: y.double(), "'y' must have dtype float32, not float64"),
        (lambda y: y[:7], r"'y' must have shape \(8,\)"),
        (lambda y: y.repeat(2)[::2], "'y' must be contiguous"),
        (lambda y: y._neg_view(), "'y' is a lazily negated view"),
        (lambda y: y.cfloat().conj(), "'y' must have dtype float32, not complex64"),
        (lambda y: y.to("meta"), "'y' is on meta, but 'x' is on cpu"),
        (lambda y: y.to_sparse(), "'y' cannot be passed"),
        (lambda y: torch.nested.nested_tensor([y, y[:3]]), "'y' cannot be passed"),
    ],
)
@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_bad_tensor_is_named(make, message, needs_gradient):
    x, y = tensors(2, 8)
    with pytest.raises(ArgumentError, match=message):
        axpy.compile()(x.requires_grad_(needs_gradient), make(y), 1)


def test_a_tensor_whose_storage_was_freed_is_refused():
    x, y = tensors(2, 8)
    y.untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match="'y' has no memory"):
        axpy(x, y, 1)


@on_each_device
def test_one_graph_serves_all_sizes_in_each_style_of_call(device):
    kernel, counter = axpy.compile(), Counter(device)

    @torch.compile(fullgraph=True, dynamic=True, backend=counter)
    def step(x, y, total):
        old = accumulate(3)(axpy(x + 1, y, scale=2.0), total)
        return kernel(old, total, 0.5) * 2

    for length in (300, 77, 1000):
        x, y, total = tensors(3, length, device=device)
        before, after = total.clone(), total + 3 * (2 * (x + 1) + y)
        assert_equal(step(x, y, total), before + 2 * after)
        assert_equal(total, after)
    assert counter.graphs == 1


@on_each_device
def test_a_size_that_is_fixed_at_compile_time_is_guarded(device):
    step = compiled(lambda x, total: accumulate(x.shape[0])(x, total), device, dynamic=True)
    for length in (2, 3):
        x, total = torch.ones(2, length, device=device).unbind()
        step(x.clone(), total := total.clone())
        assert_equal(total, x + length)


@on_each_device
def test_inductor_keeps_the_order_of_writes_and_the_strides_of_inputs(device):
    kernel = accumulate()

    @torch.compile(fullgraph=True)
    def step(x, total, left):
        kernel(x, total)
        return kernel(x, total), product(left, left, turn_right=True)

    (x, total), (left,) = tensors(2, 300, device=device), tensors(1, 5, 7, device=device)
    before = total.clone()
    assert_equal(step(x, total, left), (before + x, left @ left.T))
    assert_equal(total, before + 2 * x)


@on_each_device
def test_inductor_neither_delays_a_read_past_a_write_nor_drops_a_needed_clone(device):
    @smalti.jit
    def add_reversed(x, y, out):
        x: T.Tensor((8,))
        y: T.Tensor((8,))
        out: T.Tensor((8,))
        with T.Kernel(8, threads=32) as at:
            out[at] = x[7 - at] + y[at]

    def step(x, state):
        out = torch.empty_like(x)
        add_reversed(x, x * x, out)
        earlier = out + 1
        add_reversed(earlier, x, out)
        add_reversed(state.clone(), x, state)
        return earlier + out

    x, state = tensors(2, 8, device=device)
    expected = step(x, expected_state := state.clone())
    quickly = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    assert_equal((torch.compile(step, fullgraph=True, options=quickly)(x, state), state), (expected, expected_state))


@pytest.mark.gpu
def test_inductors_cuda_graphs():
    step = torch.compile(lambda x, y: axpy(x.sin(), y, 2.0) + 1, fullgraph=True, mode="reduce-overhead")
    for x in tensors(4, 300, device="cuda"):
        assert_close(step(x, x), 2 * x.sin() + x + 1)


def test_a_mistake_is_named_while_compiling():
    with pytest.raises(Exception, match="'y' must have dtype float32"):
        compiled(lambda x: axpy(x, x.half(), 1.0), "cpu")(torch.ones(4))


def test_fake_and_meta_tensors_give_shapes_and_tracers_see_the_call():
    with FakeTensorMode():
        assert product(torch.empty(3, 4), torch.empty(4, 5)).shape == (3, 5)
    assert product(torch.empty(3, 4, device="meta"), torch.empty(4, 5, device="meta")).is_meta
    x, y = tensors(2, 9)
    assert_equal(make_fx(lambda x, y: axpy(x, y, 2))(x, y)(y, x), 2 * y + x)


def test_export():
    class Model(torch.nn.Module):
        def forward(self, x):
            return axpy(x, x, 2.0)

    exported = torch.export.export(Model(), (torch.ones(9),), dynamic_shapes=({0: torch.export.Dim("n")},))
    (x,) = tensors(1, 200)
    assert_equal(exported.module()(x), 3 * x)


@on_each_device
def test_opcheck(device):
    left, right = (tensor.requires_grad_() for tensor in tensors(2, 6, 6, device=device))
    torch.library.opcheck(dense.compile().torch_operator, (left, right))
    torch.library.opcheck(accumulate().torch_operator, tuple(tensors(2, 9, device=device)))


@on_each_device
@pytest.mark.parametrize("compiling", [False, True])
def test_a_model_trains_as_it_does_with_torchs_own_product(device, compiling):
    class Model(torch.nn.Module):
        def __init__(self, multiply):
            super().__init__()
            self.multiply = multiply
            self.first = torch.nn.Parameter(torch.tensor(integers(12, 20)) / 20)
            self.second = torch.nn.Parameter(torch.tensor(integers(20, 3)) / 20)

        def forward(self, x):
            return (self.multiply(self.multiply(x, self.first).tanh(), self.second) - x[:, :3].sin()).square().mean()

    def train(model, step, dtype):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.05), []
        for _ in range(20):
            optimizer.zero_grad()
            loss = step(torch.tensor(integers(33, 12), device=device, dtype=dtype) / 9)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    ours, theirs = copy.deepcopy(Model(dense)).to(device), Model(torch.matmul).to(device).double()
    losses = train(ours, compiled(ours, device) if compiling else ours, torch.float32)
    assert losses == pytest.approx(train(theirs, theirs, torch.float64), rel=1e-4)
    assert losses[-1] < losses[0] / 2
    assert_close(ours.first, theirs.first.float())


@pytest.mark.parametrize("compiling", [False, True])
def test_with_no_backward_the_forward_works_and_the_backward_fails(compiling):
    def function(x, y):
        return (axpy(x, y, 2.0) + x).sum()

    x, y = tensors(2, 9)
    loss = (compiled(function, "cpu") if compiling else function)(x.requires_grad_(), y)
    assert_equal(loss, (3 * x + y).sum())
    with pytest.raises(RuntimeError, match="axpy needs a backward"):
        loss.backward()


def test_forward_mode_is_refused_rather_than_dropped():
    x, y = tensors(2, 9)
    with pytest.raises(NotImplementedError):
        torch.func.jvp(lambda x: axpy(x, y, 2), (x,), (y,))


@pytest.mark.parametrize("compiling", [False, True])
@pytest.mark.parametrize("to_a_view", [False, True])
def test_gradients_pass_through_a_written_argument(compiling, to_a_view):
    kernel = accumulate(3).with_backward(lambda inputs, outputs, gradients: (3 * gradients[1], sum(gradients)))

    def function(x, start, step):
        total = start * 2
        part = total[:9] if to_a_view else total
        return (step(x, part) ** 2).sum() + (total**3).sum()

    def by_hand(x, total):
        old = total.clone()
        total += 3 * x
        return old

    leaves = [torch.tensor(integers(length), requires_grad=True) for length in (9, 12 if to_a_view else 9)]
    loss = (compiled(function, "cpu") if compiling else function)(*leaves, kernel)
    assert_equal(torch.autograd.grad(loss, leaves), torch.autograd.grad(function(*leaves, by_hand), leaves))


def test_overwriting_what_autograd_needs_is_noticed():
    x, total = tensors(2, 9)
    loss = (x.clone().requires_grad_() * total).sum()
    accumulate()(x, total)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(ArgumentError, match="'total' is written to, but is a leaf"):
        accumulate()(x, total.requires_grad_())


def test_inference_mode():
    with torch.inference_mode():
        x, total = torch.ones(2, 9)
        assert_equal(accumulate()(x, total), x)
        assert_equal(total, 2 * x)


def test_a_backward_must_give_each_gradient():
    x, y = tensors(2, 9)
    with pytest.raises(SmaltiError, match=r"gave 1 gradients.*x, y, scale"):
        axpy.with_backward(lambda *_: x)(x.requires_grad_(), y, 1).sum().backward()


def test_vmap_and_grad():
    (left,), (right,) = tensors(1, 3, 4, 5), tensors(1, 5, 6)

    def gradients(multiply):
        return torch.vmap(torch.func.grad(lambda left: multiply(left, right).square().sum()))(left)

    assert_equal(torch.vmap(product, (0, None))(left, right), left @ right)
    assert_equal(gradients(dense), gradients(torch.matmul))


def test_vmap_over_nothing():
    assert torch.vmap(product, (0, None))(torch.ones(0, 3, 4), torch.ones(4, 5)).shape == (0, 3, 5)


@on_each_device
@pytest.mark.parametrize(("m", "n", "k"), [(0, 64, 64), (64, 0, 64), (64, 64, 0)])
def test_a_matmul_of_empty_tensors(device, m, n, k):
    left, right = (torch.ones(shape, dtype=torch.bfloat16, device=device) for shape in ((m, k), (k, n)))
    assert_equal(matmul.matmul(m, n, k)(left, right), left @ right)


def test_a_jit_function_is_pickled_by_name_and_a_kernel_says_what_to_do():
    assert pickle.loads(pickle.dumps(axpy)) is axpy
    with pytest.raises(TypeError, match=r"smalti\.save"):
        pickle.dumps(accumulate())


def test_libtorchs_functions_answer_as_its_python_bindings_do():
    native, answers = libtorch.in_native_code(), []
    assert native, "this torch lacks a symbol, so every call is slower"

    def ask(x):
        for questions in (native, libtorch.IN_PYTHON):
            answers.append((questions.is_intercepted(), questions.is_negated(x), questions.needs_gradient(x)))
        return x + 1

    x, weight = torch.ones(3), torch.nn.Parameter(torch.ones(3))
    with torch.inference_mode():
        ask(torch.ones(3))
    ask(x), ask(torch._neg_view(x)), ask(weight), ask(weight[1:]), ask(weight.detach())
    make_fx(ask)(x), torch.vmap(ask)(x), torch.jit.trace(ask, x, check_trace=False)
    assert answers[::2] == answers[1::2]
    assert [sum(column) for column in zip(*answers[::2], strict=True)] == [3, 1, 2]
    with pytest.raises(TypeError):
        native.is_negated(np.ones(1))
