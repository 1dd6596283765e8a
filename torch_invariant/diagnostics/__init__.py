"""What a symmetry is worth. ``kernel`` is always the base kernel, and all sums are in float64."""

from .bounds import gap_bound, linear_sphere_terms, target_term
from .curves import LearningCurves, Worth, learning_curves, symmetry_worth
from .dimension import EffectiveDimension, effective_dimension
from .functions import KernelFunction, j_kernels, split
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
    "KernelFunction",
    "LearningCurves",
    "NotInvariantWarning",
    "Parts",
    "Report",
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
    "spectrum",
    "split",
    "symmetry_worth",
    "target_term",
]
