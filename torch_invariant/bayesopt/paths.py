"""Random features for our kernels, from which BoTorch draws sample paths."""

from typing import Any

import torch
from botorch.sampling.pathwise.features import FeatureMap
from botorch.sampling.pathwise.features.generators import GenKernelFeatures, gen_kernel_features
from torch import Tensor

from ..averaging.operations import inverse, root
from ..groups.images import Images
from ..kernels import InvariantKernel, SoftInvariantKernel

_NUMBERS_AT_ONCE = 1 << 22


class AveragedFeatures(FeatureMap):
    """The base's features, averaged over the group. Every path that they give is exactly invariant."""

    def __init__(self, kernel: InvariantKernel | SoftInvariantKernel, base: FeatureMap) -> None:
        super().__init__()
        self.kernel, self.base = kernel, base
        self.input_transform, self.output_transform = None, torch.nn.Identity()
        self.num_outputs, self.batch_shape = base.num_outputs, kernel.batch_shape

    def forward(self, x: Tensor) -> Tensor:
        kernel, rows = self.kernel, self.kernel.selected(x)
        plain, images = self.base(rows), Images(kernel.group.on(rows.shape[-1]), whole=True)
        images.listing.check_listable()
        features: Any = 0
        for run in images.runs(max(1, _NUMBERS_AT_ONCE // max(1, plain.numel()))):
            moved = self.base(run.move(rows).flatten(-3, -2))
            features = features + moved.unflatten(-2, (len(run.shares), -1)).sum(-3) / images.count
        if isinstance(kernel, SoftInvariantKernel):
            features = features + root(kernel.weight.to(x))[..., None, None] * (plain - features)
        return features * inverse(root(kernel.raw_variances(x)))[..., None] if kernel.normalize else features


@GenKernelFeatures.register((InvariantKernel, SoftInvariantKernel))
def _averaged_features(kernel: Any, *, num_inputs: int, num_outputs: int) -> AveragedFeatures:
    width = num_inputs if kernel.active_dims is None else len(kernel.active_dims)
    return AveragedFeatures(kernel, gen_kernel_features(kernel.base_kernel, width, num_outputs))
