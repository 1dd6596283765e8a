import pytest
import torch
from botorch import acquisition as acq
from botorch.fit import fit_gpytorch_mll
from botorch.models import ModelListGP
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_kernel_feature_paths, draw_matheron_paths
from gpytorch.mlls import ExactMarginalLogLikelihood
from oracle import assert_close, normalized_sum, points

import torch_invariant as ti
from torch_invariant import groups
from torch_invariant.bayesopt import InvariantSingleTaskGP, optimize_batch

GROUP = groups.Symmetric(2) * groups.SignFlips([2], center=30)
BOUNDS = torch.tensor([[-5, -5, 20, 0], [1, 1, 40, 1e-3]], dtype=torch.float64)


def inside(*shape):
    return BOUNDS[0] + (BOUNDS[1] - BOUNDS[0]) * points(*shape, 4)


def fitted(outputs=1, bounds=BOUNDS, **options):
    x = inside(15)
    y = torch.stack([x[:, :2].sin().sum(-1) + ((x[:, 2] - 30) / 5).cos(), x[:, :2].prod(-1)], dim=-1)[:, :outputs]
    model = InvariantSingleTaskGP(x, y, GROUP, bounds, **options)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("bounds", [BOUNDS, None], ids=["bounds", "no bounds"])
def test_posteriors_fantasies_and_paths_are_invariant(outputs, bounds):
    model, orbits = fitted(outputs, bounds), GROUP.orbit(inside(3))
    fantasy = model.fantasize(inside(2), SobolQMCNormalSampler(torch.Size([5])))
    paths = draw_matheron_paths(model, torch.Size([6]))
    assert fantasy.posterior(orbits[0]).mean.shape == (5, 3, outputs)
    for read in (lambda x: model.posterior(x).mean, lambda x: fantasy.posterior(x).variance, paths):
        for images in orbits[1:]:
            assert_close(read(images), read(orbits[0]), 1e-9)


def test_the_posterior_is_that_of_the_normalised_sum():
    model, x = fitted(outcome_transform=None), inside(5, 2)
    (train,), scaled, base = model.train_inputs, model.input_transform(x), model.covar_module.base_kernel
    gram = normalized_sum(base, GROUP, train, train) + model.likelihood.noise * torch.eye(15)
    cross = normalized_sum(base, GROUP, scaled, train)
    expected = normalized_sum(base, GROUP, scaled, scaled) - cross @ torch.linalg.solve(gram, cross.mT)
    assert_close(model.posterior(x).distribution.covariance_matrix, expected, 1e-8)


@pytest.mark.parametrize("soft", [False, True])
def test_prior_paths_have_the_kernel_as_their_covariance(soft):
    model, x = fitted(soft=soft, outcome_transform=None), inside(4)
    if soft:
        model.covar_module.weight = 0.4
    values = torch.cat([draw_kernel_feature_paths(model, torch.Size([1024]))(x) for _ in range(8)])
    assert_close(values.T.cov(), model.covar_module(model.input_transform(x)).to_dense(), 0.08)


@pytest.mark.parametrize(
    ("make", "q"),
    [
        (lambda model: acq.LogExpectedImprovement(model, 1.0), 1),
        (lambda model: acq.qLogNoisyExpectedImprovement(model, inside(5)), 3),
        (lambda model: acq.qKnowledgeGradient(model, num_fantasies=4), 1),
    ],
    ids=["analytic", "monte carlo", "look-ahead"],
)
@pytest.mark.filterwarnings("ignore")
def test_acquisition_functions(make, q):
    function = make(fitted())
    batch, value = optimize_acqf(function, BOUNDS, q, num_restarts=2, raw_samples=16, options={"maxiter": 10})
    assert batch.shape == (q, 4)
    assert value.isfinite()


@pytest.mark.filterwarnings("ignore")
def test_a_batch_never_repeats_an_orbit():
    class TotalMean(acq.AcquisitionFunction):  # would put every candidate on the best orbit
        def forward(self, X):
            return self.model.posterior(X).mean.sum((-2, -1))

    batch, _ = optimize_batch(TotalMean(fitted()), BOUNDS, 4, num_restarts=2, raw_samples=32)
    distances = ((GROUP.orbit(batch)[:, :, None] - batch) / (BOUNDS[1] - BOUNDS[0])).norm(dim=-1).amin(0)
    assert (distances + torch.eye(4) > 1e-4).all()


@pytest.mark.parametrize(
    ("group", "bounds", "cause"),
    [
        (groups.Symmetric(3), BOUNDS, "does not preserve"),
        (groups.SignFlips([2]), BOUNDS, "does not preserve"),
        (groups.Rotations(2), [[-1] * 4, [1] * 4], "rotation"),
        (GROUP, BOUNDS.T, "lower bounds"),
        (groups.Symmetric(5), None, "too narrow"),
    ],
)
def test_bad_bounds(group, bounds, cause):
    with pytest.raises(ValueError, match=cause):
        InvariantSingleTaskGP(inside(5), points(5, 1), group, bounds)


def test_it_saves_and_loads(tmp_path):
    model, x = fitted(2, soft=True), inside(3)
    ti.save(model, tmp_path / "model")
    assert_close(ti.load(tmp_path / "model").to(x).posterior(x).variance, model.posterior(x).variance)


def test_a_sampled_group_acts_in_the_users_units():
    group, x = (
        groups.from_sampler(lambda random: random.random(), lambda s, x: (x + 360 * s) % 360, 8),
        360 * points(6, 2),
    )
    model = InvariantSingleTaskGP(x, points(6, 1), group, [[0, 0], [360, 360]])
    kernel, scale = model.covar_module, model.input_transform.transform
    images = torch.cat([scale((x + 360 * shift) % 360) for shift in group.sample])
    expected = kernel.base_kernel(images).to_dense().view(8, 6, 8, 6).mean((0, 2))
    assert_close(kernel.raw_variances(scale(x)), expected.diagonal())


@pytest.mark.parametrize("soft", [False, True])
def test_a_subset_of_the_outputs(soft):
    model, x = fitted(2, soft=soft), inside(3)
    assert_close(model.subset_output([1]).posterior(x).mean, model.posterior(x).mean[:, 1:], 1e-8)


@pytest.mark.filterwarnings("ignore")
def test_a_batch_for_a_list_of_models():
    total = acq.GenericMCObjective(lambda y, X=None: y.sum(-1))
    function = acq.qLogExpectedImprovement(ModelListGP(fitted(), fitted()), 1.0, objective=total)
    assert optimize_batch(function, BOUNDS.tolist(), 2, num_restarts=1, raw_samples=8)[0].shape == (2, 4)


def test_a_replaced_candidate_keeps_the_constraints():
    class TotalMean(acq.AcquisitionFunction):
        def forward(self, X):
            return self.model.posterior(X).mean.sum((-2, -1))

    below = [(torch.tensor([0, 1]), -torch.ones(2).double(), 4.0)]  # the first two add up to -4 at most
    batch, _ = optimize_batch(
        TotalMean(fitted()), BOUNDS, 4, 2, 32, fixed_features={2: 33.0}, inequality_constraints=below
    )
    assert (batch[:, 2] == 33).all()
    assert (batch[:, :2].sum(1) <= -4 + 1e-6).all()
    assert torch.pdist(batch[:, :2].sort().values).min() > 1e-4
