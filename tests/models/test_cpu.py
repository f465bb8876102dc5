"""How the CPU is used: which library multiplies matrices, and on how many threads."""

import pytest
import torch
from torch.testing import assert_close

from burnish.models import hardware, onednn


@pytest.fixture
def products(monkeypatch):
    """The shapes of the products that oneDNN makes, on any CPU."""
    made, product = [], onednn._product
    monkeypatch.setattr(onednn, "_product", lambda a, b, bias: made.append(a.shape) or product(a, b, bias))
    library = None if onednn.set_up_onednn() else onednn.replace_products()
    yield made
    if library:
        library._destroy()


def test_a_linear_layer_gives_the_same_outputs_and_gradients_on_onednn(products):
    def outcome(dtype):
        torch.manual_seed(0)
        layer, x = torch.nn.Linear(256, 192).to(dtype), torch.randn(2, 64, 256).to(dtype).requires_grad_()
        output = layer(x)
        return [one.float() for one in (output, *torch.autograd.grad(output.sin().sum(), [x, *layer.parameters()]))]

    assert_close(outcome(torch.float32), outcome(torch.float64), atol=1e-4, rtol=1e-5)
    assert len(products) == 3


def test_a_long_sum_keeps_its_small_terms(products):
    a, b = torch.full((16, 50_000), 1e-8), torch.ones(50_000, 64)
    a[:, 0] = 1
    assert_close(torch.addmm(b[0], a, b), torch.full((16, 64), 2.0005), atol=1e-4, rtol=0)
    assert products


def test_what_onednn_does_not_take_goes_to_the_usual_kernel(products):
    a, b, bias = torch.randn(128, 256), torch.randn(256, 384), torch.randn(128, 384)
    exact = (a.double() @ b.double()).float()
    assert_close(torch.addmm(bias, a, b), bias + exact, atol=1e-3, rtol=0)
    assert_close(torch.addmm(bias[0], a, b, alpha=2), bias[0] + 2 * exact, atol=1e-3, rtol=0)
    assert_close(a @ b[:, ::2], exact[:, ::2], atol=1e-3, rtol=0)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        b @ a
    assert not products


@pytest.mark.parametrize(("variable", "cores", "expected"), [(None, 2, [2]), (None, 64, []), ("8", 2, [])])
def test_threads_follow_a_containers_limit_unless_the_user_has_set_them(monkeypatch, variable, cores, expected):
    chosen = []
    monkeypatch.setattr(hardware, "usable_cores", lambda: cores)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if variable:
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
    hardware.limit_threads()
    assert chosen == expected
