"""Times each way of calling the kernel on odd shapes, beside invariantkernels. Prints the peer's time over ours."""

import torch
from cases import Model, peer_kernel, training_step, with_cholesky
from gpytorch.kernels import MaternKernel
from timing import seconds

import torch_invariant as ti
from torch_invariant.groups import Cyclic, SquareSymmetries, Symmetric

SHAPES = {
    "order 2, 2 columns, n = 20": (Symmetric(2), 20),
    "order 2, 2 columns, n = 2,500": (Symmetric(2), 2500),
    "order 13, 13 columns, n = 150": (Cyclic(13), 150),
    "order 6, 60 columns, n = 700": (Symmetric(torch.arange(60).view(3, 20)), 700),
    "order 8, 784 columns, n = 500": (SquareSymmetries(28), 500),
    "order 5,040, 7 columns, n = 50": (Symmetric(7), 50),
}


def calls(kernel, x):
    y, new = torch.sin(4 * x).sum(-1), torch.rand(32, 2, x.shape[1], dtype=x.dtype, requires_grad=True)
    model = Model(x, y, kernel).to(x.dtype).eval()

    def predict(points):
        posterior = model(points)
        return (posterior.mean + posterior.variance).sum()

    return {
        "Gram matrix": torch.no_grad()(lambda: kernel(x).to_dense()),
        "training step": training_step(x, y, kernel),
        "one prediction": torch.no_grad()(lambda: predict(new[0, :1])),
        "32 pairs of predictions, with gradients": lambda: torch.autograd.grad(predict(new), new),
    }


rows = {}
for name, (group, count) in SHAPES.items():
    for dtype in (torch.float64, torch.float32):
        x = torch.rand(count, len(group.columns), dtype=dtype, generator=torch.Generator().manual_seed(0))
        ours, theirs = (calls(make(MaternKernel(2.5), group), x) for make in (ti.InvariantKernel, peer_kernel))
        for use, call in ours.items():
            # The peer joins the training inputs to each batch, which at this size takes many gigabytes.
            if "32" in use and 32 * count * group.order * 2 * x.shape[1] > 1e9:
                rows.setdefault(name, {}).setdefault(use, []).append("–")
                continue
            both = call, with_cholesky(theirs[use])
            [warm_up() for warm_up in both]
            mine, peer = (seconds(each, 0.25) for each in both)
            rows.setdefault(name, {}).setdefault(use, []).append(f"{peer / mine:.1f}")
print("| float64 / float32 |", " | ".join(ours), "|\n" + "|---" * 5 + "|")
for name, row in rows.items():
    print("|", name, "|", " | ".join(" / ".join(ratios) for ratios in row.values()), "|")
