"""Kernels as XLA's custom calls."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers import accumulate, axpy, dense, integers, product
from numpy.testing import assert_allclose, assert_array_equal
from plans import given, in_python, output

import smalti
import smalti.language as T
from smalti import ArgumentError
from smalti.runtime.plan import Requirement, ScalarParameter, TensorParameter


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], autouse=True)
def device(request):
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


def arrays(count, *shape):
    return [jnp.asarray(integers(*shape, seed=seed)) for seed in range(count)]


@pytest.mark.parametrize("length", [0, 300])
@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
def test_outputs_are_jax_arrays_on_the_same_device(transform, length):
    x, y = arrays(2, length)
    out = transform(lambda x, y: axpy(x + 1, y, 2) * 3)(x, y)
    assert isinstance(out, jax.Array) and out.devices() == x.devices()
    assert_array_equal(out, (2 * (x + 1) + y) * 3)


def test_scalars_may_be_traced_and_numpy_arrays_may_join():
    (x,), y = arrays(1, 9), integers(9, seed=1)
    assert_array_equal(jax.jit(lambda x, scale: axpy(x, y, scale))(x, -3), -3 * x + y)


@pytest.mark.parametrize(("dtype", "value"), [("int8", -5), ("uint8", 200), ("int64", -7), ("bool", True)])
def test_traced_integers_keep_their_sign(dtype, value):
    kernel = in_python(
        lambda out, number, **_: out.fill(number), given("x"), ScalarParameter("number", dtype), output("out")
    )
    assert_array_equal(jax.jit(kernel)(jnp.ones(3), value), value)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
def test_a_written_argument_comes_back_as_a_new_array(transform):
    x, total = arrays(2, 300)
    before = np.array(total)
    old, new = transform(accumulate(2))(x, total)
    assert_array_equal([total, old, new], [before, before, before + 2 * x])
    assert_array_equal(transform(lambda x: accumulate(2)(x, x))(x), [x, 3 * x])


def test_vmap_and_scan():
    (left,), (right,) = arrays(1, 4, 3, 5), arrays(1, 5, 6)
    assert_array_equal(jax.vmap(product, (1, None))(left, right), np.einsum("mbk,kn->bmn", left, right))
    total, olds = jax.lax.scan(lambda total, x: accumulate()(x, total)[::-1], right[0], right[1:])
    assert_array_equal([*olds, total], np.cumsum(right, 0))


def test_the_kernel_sees_row_major_memory_whatever_xla_chose():
    (left,) = arrays(1, 5, 7)
    assert_array_equal(jax.jit(lambda left: product(left.T, left).T)(left), np.asarray(left).T @ np.asarray(left))


def test_shard_map_with_gradients(device):
    mesh = jax.sharding.Mesh(jax.devices(device)[:2], ("rows",))
    sharded = jax.shard_map(dense, mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows"))
    left, right = integers(8, 5), integers(5, 3)
    assert_array_equal(jax.jit(sharded)(left, right), left @ right)
    gradients = jax.jit(jax.grad(lambda *both: (sharded(*both) ** 2).sum(), (0, 1)))(left, right)
    assert_array_equal(gradients[0], 2 * left @ right @ right.T)
    assert_array_equal(gradients[1], 2 * left.T @ left @ right)


def test_a_model_trains_as_it_does_with_jaxs_own_product():
    def train(multiply):
        def loss(weights, x):
            return ((multiply(jnp.tanh(multiply(x, weights[0])), weights[1]) - jnp.sin(x[:, :3])) ** 2).mean()

        @jax.jit
        def step(weights, x):
            value, gradients = jax.value_and_grad(loss)(weights, x)
            return value, [weight - 0.05 * gradient for weight, gradient in zip(weights, gradients, strict=True)]

        weights, losses = [integers(12, 20) / 20, integers(20, 3) / 20], []
        for _ in range(20):
            value, weights = step(weights, integers(33, 12) / 9)
            losses.append(value)
        return losses

    losses = train(dense)
    assert_allclose(losses, train(lambda left, right: jnp.matmul(left, right, precision="highest")), rtol=1e-4)
    assert losses[-1] < losses[0] / 2


def test_gradients_pass_through_a_written_argument_and_under_vmap():
    kernel = accumulate(3).with_backward(lambda inputs, outputs, gradients: (3 * gradients[1], sum(gradients)))

    def gradients(step):
        def loss(x, total):
            old, new = step(x, total)
            return (old**2).sum() + (new**3).sum()

        return jax.vmap(jax.grad(loss, (0, 1)))(*arrays(2, 2, 9))

    assert_array_equal(gradients(kernel), gradients(lambda x, total: (total, total + 3 * x)))


def test_with_no_backward_a_gradient_is_an_error_and_a_constant_is_not():
    x, y = arrays(2, 9)
    with pytest.raises(RuntimeError, match="axpy needs a backward"):
        jax.grad(lambda x: axpy(x, y, 2).sum())(x)
    assert_array_equal(jax.grad(lambda x: (x * axpy(y, y, 2)).sum())(x), 3 * y)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: (x, x.astype("bfloat16"), 1), "'y' must have dtype float32, not bfloat16"),
        (lambda x: (x, x[:3], 1), r"'y' must have shape \(8,\)"),
        (lambda x: (x, np.ones(8), 1), "'y' has dtype float64"),
        (lambda x: (x, jax.random.split(jax.random.key(0), 8), 1), "'y' must have dtype float32, not key"),
        (lambda x: (x, None, 1), "'y' is None"),
        (lambda x: (x, [1] * 8, 1), "'y' must be a tensor"),
        (lambda x: (x, x, x), "'scale' must be one float32"),
        (lambda x: (x, x, "1"), "'scale' must be a real number"),
    ],
)
def test_a_bad_argument_is_named_while_tracing(make, message):
    with pytest.raises(ArgumentError, match=message):
        jax.jit(lambda x: axpy.compile()(*make(x))).trace(jnp.ones(8))


def test_what_only_the_launch_can_find_is_an_error_too():
    def fail(**_):
        raise ZeroDivisionError("on purpose")

    odd = in_python(fail, given("x"), output("out"), requirements=(Requirement(("%", "n", 2), "n must be odd"),))
    for length, message in ((2, "n must be odd"), (3, "ZeroDivisionError: on purpose")):
        with pytest.raises(Exception, match=message):
            odd(jnp.ones(length)).block_until_ready()


def test_a_workspace_is_supplied_and_zeroed():
    def run(x, out, scratch, n):
        scratch += x
        out[:] = scratch

    scratch = TensorParameter("scratch", "float32", ("n",), origin="workspace", zeroed=True)
    kernel, (x,) = jax.jit(in_python(run, given("x"), output("out"), scratch)), arrays(1, 300)
    assert_array_equal(kernel(kernel(x)), x)


def test_a_strided_parameter_and_bfloat16():
    @smalti.jit
    def negate(x):
        m, n, row = T.dynamic("m"), T.dynamic("n"), T.dynamic("row")
        x: T.StridedTensor((m, n), (row, 1), "bfloat16")
        out = T.empty((m, n), "bfloat16")
        with T.Kernel(m, T.ceildiv(n, 128)) as (i, block):
            for j in T.Parallel(128):
                out[i, block * 128 + j] = -x[i, block * 128 + j]
        return out

    x = arrays(1, 3, 5)[0].astype("bfloat16")
    assert (jax.jit(negate)(x) == -x).all()


def test_no_python_runs_in_a_compiled_call(device):
    (x,), calls = arrays(1, 9), []
    step = jax.jit(lambda x: axpy(x, x, 2))
    step(x).block_until_ready()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_filename))
    try:
        step(x).block_until_ready()
    finally:
        sys.setprofile(None)
    assert not [file for file in calls if "smalti" in file]
    assert "smalti_kernel" in step.lower(x).as_text()


CACHED = """
import sys, jax, numpy as np
from layers import accumulate

hits = []
jax.monitoring.register_event_listener(lambda event: hits.append(event.endswith("/cache_hits")))
for gain in map(int, sys.argv[2:]):
    x = jax.device_put(np.ones(4, "float32"), jax.devices(sys.argv[1])[0])
    print(gain, np.asarray(jax.jit(lambda x: accumulate(gain)(x, x)[1])(x))[0], end=" ")
print(sum(hits))
"""


def test_the_persistent_cache_finds_the_right_kernel_in_another_process(tmp_path, device):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }

    def run(*gains):
        command = [sys.executable, "-c", CACHED, device, *gains]
        return subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True, check=True).stdout

    assert run("1", "2") == "1 2.0 2 3.0 0\n"
    assert run("3", "2", "1") == "3 4.0 2 3.0 1 2.0 2\n"


def test_an_array_that_is_read_at_compile_time_counts_at_each_trace():
    @smalti.jit(target="interpret")
    def scale(x):
        x: T.Tensor((1,))
        out = T.empty((1,))
        with T.Kernel(1):
            out[0] = x[0] * float(np.asarray(rate))
        return out

    for factor in (2.0, 3.0):
        rate, one = jnp.asarray(factor), jnp.ones(1)
        assert scale(one).item() == jax.jit(lambda x: scale(x))(one).item() == factor
