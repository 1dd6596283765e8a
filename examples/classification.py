"""
Classification
==============

Classify 20,000 points with a variational GP in minibatches. Only the kernel's line knows of the symmetry.
"""

import gpytorch
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.variational import CholeskyVariationalDistribution, VariationalStrategy

import torch_invariant as ti


class Classifier(gpytorch.models.ApproximateGP):
    def __init__(self, inducing_points, group):
        distribution = CholeskyVariationalDistribution(len(inducing_points), mean_init_std=0)
        super().__init__(VariationalStrategy(self, inducing_points, distribution, learn_inducing_locations=True))
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = ScaleKernel(ti.InvariantKernel(RBFKernel(), group))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def label(x):
    return (torch.sin(4 * x).sum(-1) > 0.5).double()


x, x_test = (ti.diagnostics.sample_cube(count, 4, seed) * 2 for seed, count in enumerate((20_000, 2_000)))
y, errors = label(x), {}
for name, group in {"plain": None, "invariant": ti.groups.Symmetric(4)}.items():
    model, likelihood = Classifier(x[:48].clone(), group).double(), gpytorch.likelihoods.BernoulliLikelihood()
    objective = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=len(x))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(4):
        for rows, labels in zip(x.split(250), y.split(250), strict=True):
            optimiser.zero_grad()
            (-objective(model(rows), labels)).backward()
            optimiser.step()
    errors[name] = ((model.eval()(x_test).mean > 0) != label(x_test)).double().mean().item()
    print(f"{name}: test error {errors[name]:.1%}")
