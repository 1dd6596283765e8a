"""Classification by ridge regression on one-hot targets."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from .estimating import all_or_nothing, untorched
from .estimators import KernelRidge


class KernelRidgeClassifier(ClassifierMixin, BaseEstimator):
    """Fits ``KernelRidge`` to one-hot targets, and predicts the best-scoring class. Its arguments are the same.

    Attributes:
        classes_: the labels, in the order of the scores.
        regressor_: the fitted ``KernelRidge``.

    >>> from torch_invariant.groups import SignFlips
    >>> model = KernelRidgeClassifier(SignFlips(1)).fit([[0], [1], [4], [5]], ["near", "near", "far", "far"])
    >>> model.predict([[-0.5], [-4.5]]).tolist()
    ['near', 'far']
    """

    __init__ = KernelRidge.__init__

    @all_or_nothing
    def fit(self, X: Any, y: Any) -> Self:
        _, labels = validate_data(self, untorched(X), y.numpy(force=True) if isinstance(y, Tensor) else y)
        check_classification_targets(labels)
        self.classes_, numbers = np.unique(labels, return_inverse=True)
        one_hot = numbers[:, None] == np.arange(len(self.classes_))
        self.regressor_ = KernelRidge(**self.get_params(deep=False)).fit(X, one_hot.astype(float))
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """A score for each class. With two classes, as in scikit-learn, only the lead of the second."""
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        best = self._scores(X).argmax(axis=1)
        return self.classes_[best]

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        validate_data(self, untorched(X), reset=False)  # so that an error names this class
        return self.regressor_.predict(X)
