"""What a symmetry is worth. ``kernel`` is always the base kernel, and all sums are in float64."""

from .bounds import gap_bound, linear_sphere_terms, target_term
from .curves import LearningCurves, Worth, learning_curves, symmetry_worth
from .dimension import EffectiveDimension, effective_dimension
from .evidence import InconclusiveWarning, Ranking, SymmetryTest, select_group, symmetry_test
from .functions import KernelFunction, j_kernels, split, split_posterior
from .gap import ExpectedGap, Gap, expected_gap, measure_gap, predict_gap
from .parts import Parts
from .samples import NotInvariantWarning, sample_cube, sample_gaussian, sample_sphere
from .spectral import Eigensystem, effective_degrees_of_freedom, spectrum
from .summary import Report, report

__all__ = [
    "EffectiveDimension",
    "Eigensystem",
    "ExpectedGap",
    "Gap",
    "InconclusiveWarning",
    "KernelFunction",
    "LearningCurves",
    "NotInvariantWarning",
    "Parts",
    "Ranking",
    "Report",
    "SymmetryTest",
    "Worth",
    "effective_degrees_of_freedom",
    "effective_dimension",
    "expected_gap",
    "gap_bound",
    "j_kernels",
    "learning_curves",
    "linear_sphere_terms",
    "measure_gap",
    "predict_gap",
    "report",
    "sample_cube",
    "sample_gaussian",
    "sample_sphere",
    "select_group",
    "spectrum",
    "split",
    "split_posterior",
    "symmetry_test",
    "symmetry_worth",
    "target_term",
]
