"""The suites that GPyTorch and linear_operator ship for their own classes."""

import unittest

import torch
from gpytorch import kernels as gk
from gpytorch.test import base_kernel_test_case
from linear_operator.operators import DiagLinearOperator
from linear_operator.test import linear_operator_test_case as operator_cases
from oracle import double_sum

from torch_invariant import ExactKernel, InvariantKernel, ResidualKernel, groups
from torch_invariant.kernels.prediction import KernelMatrix
from torch_invariant.linalg.exact import ExactDense, ExactSum

SWAP = groups.Symmetric(2)


class _KernelSuite(base_kernel_test_case.BaseKernelTestCase):
    def create_kernel_no_ard(self, **options):
        return self.wrap(self.base(**options))

    def create_kernel_ard(self, num_dims, **options):
        return self.wrap(self.base(ard_num_dims=num_dims, **options))

    def base(self, **options):
        return gk.MaternKernel(2.5, **options)


class _GroupKernelSuite(_KernelSuite):
    def create_kernel_no_ard(self, active_dims=None, **options):
        # The suite expects active_dims to come first, as the wrapper's do.
        return self.wrap(self.base(**options), active_dims=active_dims)


class TestInvariantKernel(_GroupKernelSuite, unittest.TestCase):
    def wrap(self, base, **options):
        return InvariantKernel(base, SWAP, **options)


class TestNormalizedOpaqueKernel(_GroupKernelSuite, unittest.TestCase):
    def base(self, **options):
        return gk.PeriodicKernel(**options)

    def wrap(self, base, **options):
        return InvariantKernel(base, SWAP, normalize=True, **options)


class TestResidualKernel(_GroupKernelSuite, unittest.TestCase):
    def wrap(self, base, **options):
        return ResidualKernel(base, SWAP, **options)


class TestExactKernel(_KernelSuite, unittest.TestCase):
    def wrap(self, base):
        return ExactKernel(base)


class _Dense:
    def evaluate_linear_op(self, operator):
        """By plain torch, from the operator's own tensors, whose gradients the suites compare."""
        if isinstance(operator, ExactSum):
            return sum(map(self.evaluate_linear_op, operator.linear_ops))
        if not isinstance(operator, KernelMatrix):
            return operator.to_dense()
        x1, x2, weights, theta, scale = operator.representation()
        images = torch.stack([x2, x2.flip(-1)])
        squares = ((x1[..., :, None, :] - images[..., None, :, :]).square() * weights).sum(-1)
        return scale * torch.exp(-squares / 2).mean(0) + 0 * theta


class _SquareSuite(_Dense, operator_cases.LinearOperatorTestCase):
    should_call_cg = should_call_lanczos = should_call_lanczos_diagonalization = False
    should_test_sample = True
    batch = ()

    def kernel_matrix(self, rows=5, columns=None):
        generator = torch.Generator().manual_seed(0)
        x = (
            torch.arange(rows)[:, None] * torch.tensor([1.0, 0.5])
            + torch.rand(*self.batch, rows, 2, generator=generator) / 4
        )
        kernel = InvariantKernel(gk.RBFKernel().requires_grad_(False), SWAP)
        operator = kernel(x, x.clone() if columns is None else x[..., :columns, :] + 0.1)
        assert torch.allclose(operator.to_dense(), double_sum(kernel.base_kernel, SWAP, *operator.representation()[:2]))
        return operator.clone().detach().requires_grad_(True)


class TestKernelMatrix(_SquareSuite, unittest.TestCase):
    def create_linear_op(self):
        return self.kernel_matrix()


class TestBatchOfKernelMatrices(TestKernelMatrix):
    batch = (2, 3)


class TestNoisyKernelMatrix(_SquareSuite, unittest.TestCase):
    batch = (3,)

    def create_linear_op(self):
        return self.kernel_matrix() + DiagLinearOperator(torch.ones(*self.batch, 5, requires_grad=True))


class TestExactDense(_SquareSuite, unittest.TestCase):
    batch = (3,)

    def create_linear_op(self):
        return ExactDense(self.kernel_matrix().to_dense().detach().requires_grad_())


class TestCrossMatrix(_Dense, operator_cases.RectangularLinearOperatorTestCase, unittest.TestCase):
    batch = (3,)

    def create_linear_op(self):
        return _SquareSuite.kernel_matrix(self, 6, 5)
