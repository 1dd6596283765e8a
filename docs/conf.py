"""Sphinx settings. `make docs` builds the site."""

project = "torch_invariant"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_gallery.gen_gallery"]
exclude_patterns = ["_build"]
html_theme, html_title, html_show_copyright = "furo", project, False

myst_heading_anchors = 2
# scikit-learn writes those methods, and their docstrings link to its own site.
_ROUTING = ", ".join(f"set_{method}_request" for method in ("fit", "predict", "score"))
_HOOKS = "batched, expand_batch, expression, extra_repr, forward, leaf, on, selected"
autodoc_default_options = {
    "members": True,
    "inherited-members": True,
    "special-members": "__call__",
    "exclude-members": f"{_ROUTING}, {_HOOKS}",
}
autodoc_typehints, autodoc_inherit_docstrings, napoleon_use_ivar = "none", False, True

strip_signature_backslash = True  # keeps the underscore of fitted attributes

sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "gallery",
    "ignore_pattern": r"real_data\.py|search\.py",
    # Only these are run, since the others only print.
    "filename_pattern": r"demo|digits|diagnostics_tour|paper|wide_networks|bayesian_optimisation",
    "download_all_examples": False,
    "write_computation_times": False,
}


def _skip_foreign(app, what, name, member, skip, options):
    """Of what a class inherits, show only what we define."""
    function = getattr(member, "fget", member)
    is_method = "." in getattr(function, "__qualname__", "") or name == "__call__"
    return True if is_method and not str(getattr(function, "__module__", "")).startswith("torch_invariant") else None


def setup(app):
    app.connect("autodoc-skip-member", _skip_foreign)
