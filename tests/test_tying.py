"""Lengthscales that are shared by the columns that a group mixes."""

import copy
import pickle

import pytest
import torch
from gpytorch import constraints, priors
from gpytorch import kernels as gk
from oracle import (
    FUSED_1,
    FUSED_2,
    GROUPS,
    TILED_1,
    OwnRadialKernel,
    assert_close,
    double_sum,
    methods,
    perturbed,
    points,
)

from torch_invariant import ExactKernel, InvariantKernel, groups, tie_lengthscales

S3 = groups.Symmetric(3)


def ard(width=4, **options):
    return gk.RBFKernel(ard_num_dims=width, **options)


@pytest.mark.parametrize(
    ("group", "labels"),
    [
        (None, [0, 1, 2, 3]),
        (S3, [0, 0, 0, 1]),
        (groups.Cyclic(4), [0, 0, 0, 0]),
        (GROUPS["blocks"], [0, 0, 1, 1]),
        (GROUPS["flips"], [0, 1, 2, 3]),
        (GROUPS["rotations"], [0, 0, 1, 2]),
    ],
)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_one_value_for_each_set_of_mixed_columns(group, labels, batch):
    tied = perturbed(tie_lengthscales(ard(batch_shape=torch.Size(batch)), group))
    assert tied.raw_lengthscale.shape == (*batch, 1, max(labels) + 1)
    assert_close(tied.lengthscale, torch.nn.functional.softplus(tied.raw_lengthscale)[..., labels])
    assert_close(tie_lengthscales(tied, group).lengthscale, tied.lengthscale)


def test_values_are_averaged_and_the_original_is_untouched():
    original = ard()
    original.lengthscale = torch.tensor([1.0, 2.0, 6.0, 5.0])
    assert_close(tie_lengthscales(original, S3).lengthscale, [[3, 3, 3, 5]], 1e-6)
    assert_close(original.lengthscale, [[1, 2, 6, 5]], 1e-6)


@pytest.mark.parametrize("width", [3, 4])
@pytest.mark.parametrize("value", [2.0, torch.tensor([2.0]), torch.tensor([[2.0]]), torch.tensor([1.0, 2, 3, 2])])
def test_the_setter_keeps_the_tie(width, value):
    tied = tie_lengthscales(ard(width), S3)
    tied.lengthscale = value[:width] if torch.as_tensor(value).dim() else value
    assert_close(tied.lengthscale, torch.full((1, width), 2), 1e-6)


@pytest.mark.parametrize("width", [3, 4])
def test_the_tie_survives_training_conversion_and_copying(width):
    def make():
        return InvariantKernel(
            tie_lengthscales(ard(width, lengthscale_constraint=constraints.Interval(0.1, 4)), S3), S3
        )

    kernel, x = make().double(), points(5, width)
    kernel(x).to_dense().sum().backward()
    torch.optim.SGD(kernel.parameters(), 0.5).step()
    loaded = make().double()
    loaded.load_state_dict(kernel.state_dict())
    for other in (loaded, copy.deepcopy(kernel), pickle.loads(pickle.dumps(kernel))):
        assert methods(other, x) == [FUSED_1]
        assert_close(other(x), double_sum(kernel.base_kernel, S3, x, x))
        constraint = other.base_kernel.raw_lengthscale_constraint
        assert constraint.lower_bound.dtype == constraint.untied.lower_bound.dtype == torch.float64
        assert_close(constraint.upper_bound, 4)


def test_priors_and_frozen_parameters_carry_over():
    original = ard(lengthscale_prior=priors.GammaPrior(3.0, 6.0)).requires_grad_(False)
    tied = tie_lengthscales(original, S3)
    assert not tied.raw_lengthscale.requires_grad
    tied.sample_from_prior("lengthscale_prior")
    ((_, module, _, read, _),) = tied.named_priors()
    assert torch.equal(read(module), tied.lengthscale)
    assert not torch.equal(tied.lengthscale, original.lengthscale)


def test_a_constraint_without_transform_keeps_its_bounds_and_values():
    original = ard(lengthscale_constraint=constraints.GreaterThan(0.025, transform=None, initial_value=0.7))
    original.lengthscale = torch.tensor([1.0, 1.0, 1.0, 2.0])
    tied = tie_lengthscales(original, S3)
    assert not tied.raw_lengthscale_constraint.enforced
    assert_close(tied.raw_lengthscale_constraint.lower_bound, 0.025, 1e-6)
    assert_close(tied.raw_lengthscale, [[1, 2]])


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: gk.ScaleKernel(ard() + gk.LinearKernel(ard_num_dims=4)), [FUSED_1] * 2),
        (lambda: ard() * gk.PeriodicKernel(ard_num_dims=4), [TILED_1]),
        (lambda: gk.ScaleKernel(ard(active_dims=[3, 1, 0, 2])), [FUSED_1]),
        (
            lambda: gk.ScaleKernel(ard(3, active_dims=[1, 2, 3]) + gk.RBFKernel(), active_dims=[3, 0, 1, 2]),
            [FUSED_1] * 2,
        ),
        (lambda: gk.MultitaskKernel(gk.ScaleKernel(ard()), num_tasks=2), [TILED_1]),
        (lambda: ExactKernel(ard()), [FUSED_1]),
        (lambda: gk.RBFKernel(), [FUSED_1]),
        (lambda: ard(2, active_dims=[0, 1]), [FUSED_2]),
    ],
)
def test_compositions_are_tied_throughout(make, expected):
    tied, x = perturbed(tie_lengthscales(make(), S3)), points(4, 4)
    assert methods(InvariantKernel(tied, S3), x) == expected
    assert_close(InvariantKernel(tied, S3)(x), double_sum(tied, S3, x, x))


def test_a_tie_for_another_group_does_not_get_the_single_sum():
    tied, x = perturbed(tie_lengthscales(ard(), groups.Symmetric(2))), points(4, 4)
    assert methods(InvariantKernel(tied, S3), x) == [FUSED_2]
    assert methods(InvariantKernel(tie_lengthscales(tied, S3), S3), x) == [FUSED_1]


def test_a_tied_kernel_of_ones_own_may_claim_to_commute():
    tied, x = perturbed(tie_lengthscales(OwnRadialKernel(ard_num_dims=4), S3)), points(4, 4)
    assert_close(InvariantKernel(tied, S3, commutes=True)(x), double_sum(tied, S3, x, x))


def test_a_single_tie_can_be_tied_again():
    tied = tie_lengthscales(tie_lengthscales(ard(3), S3), groups.Symmetric(2))
    assert (tied.lengthscale.shape, tied.raw_lengthscale.shape) == ((1, 3), (1, 2))


@pytest.mark.parametrize(
    ("kernel", "group", "message"),
    [
        (ard(2), S3, "at least 3"),
        (ard(), groups.Symmetric(["a", "b"]), "no names"),
        (ard(3, lengthscale_constraint=constraints.Interval(torch.zeros(3), torch.ones(3))), S3, "one pair of bounds"),
    ],
)
def test_impossible_ties_are_explained(kernel, group, message):
    with pytest.raises(ValueError, match=message):
        tie_lengthscales(kernel, group)
