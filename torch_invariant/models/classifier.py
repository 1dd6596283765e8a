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
    """An invariant classifier, which fits ``KernelRidge`` to one-hot targets and predicts the best-scoring class.

    Args:
        group: a group from ``torch_invariant.groups``, which may use a DataFrame's column names, or None for no
            symmetry.
        kernel: the base kernel, used exactly as given. By default it is Matérn-5/2 with tied lengthscales, fitted by
            marginal likelihood to the targets scaled to variance 1.
        alpha: the ridge, which is added to the diagonal of the Gram matrix exactly as given. By default it is the one
            with the least leave-one-out error.
        averaging: ``"kernel"`` trains with the invariant kernel, and is usually the best. ``"predictor"`` trains with
            the base kernel and averages the result over the group. ``"none"`` does not average.
        fit_intercept: subtract each class's share of the rows before the fit, and add it to that class's scores.
        solver: "auto", "cholesky", "cg", "nystrom", or settings from ``torch_invariant.solvers``. "auto" takes Cholesky
            while that fits in memory, and conjugate gradients beyond.
        fit_points: hyperparameters are chosen on at most this many random rows. None takes all rows.
        device: the torch device to compute on. Results are NumPy arrays on any device.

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
        """Fit the classifier. A fit that fails or is interrupted leaves it as it was.

        Args:
            X: inputs of shape (n, d), as an array, a list, a DataFrame or a tensor.
            y: class labels of shape (n,).

        Returns:
            This classifier.
        """
        _, labels = validate_data(self, untorched(X), y.numpy(force=True) if isinstance(y, Tensor) else y)
        check_classification_targets(labels)
        self.classes_, numbers = np.unique(labels, return_inverse=True)
        one_hot = numbers[:, None] == np.arange(len(self.classes_))
        self.regressor_ = KernelRidge(**self.get_params(deep=False)).fit(X, one_hot.astype(float))
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Score each class at new inputs.

        Args:
            X: inputs of shape (m, d).

        Returns:
            Scores of shape (m, classes), in the order of ``classes_``. With two classes, as in scikit-learn, the shape
            is (m,), and each entry is the score of the second class minus that of the first.
        """
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        """Predict the class with the highest score.

        Args:
            X: inputs of shape (m, d).

        Returns:
            Labels of shape (m,).
        """
        best = self._scores(X).argmax(axis=1)
        return self.classes_[best]

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        validate_data(self, untorched(X), reset=False)  # so that an error names this class
        return self.regressor_.predict(X)
