"""Sphinx's settings. Nothing here uses the network."""

from importlib import metadata

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml
from sphinx.application import Sphinx
from sphinx.writers.html5 import HTML5Translator

project = "pymc_calib"
author = copyright = "The pymc_calib developers"
version = release = metadata.version(project)

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
myst_enable_extensions = ["dollarmath"]
myst_update_mathjax = False
myst_dmath_allow_digits = myst_dmath_allow_space = False

# build.py has run the pages, and hands each over as a notebook under its own name, so that links still work.
nb_execution_mode = "off"
nb_custom_formats = {".md": ["nbformat.reads", {"as_version": 4}]}

# Members that the package's own modules share. They are neither documented nor pinned.
_INTERNAL = (
    "memory, stored_name, to_record, from_record, review, settings, output_space, row_labels, is_stored, "
    "standardised, standardised_sd, unit_design, value_labels, slot, experiment_size"
)
autodoc_default_options = {
    "members": True,
    "member-order": "bysource",
    "exclude-members": _INTERNAL,
}
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
add_module_names = False
# These keep entries such as "sd, cov" in one piece.
napoleon_use_param = napoleon_use_rtype = False
napoleon_custom_sections = [("Attributes", "params_style")]

html_theme_options = {"page_width": "1200px", "body_max_width": "none"}
html_static_path = ["static"]
html_math_renderer = "mathml"


def _write_math(translator: HTML5Translator, node: nodes.Element) -> None:
    translator.body.append(tex2mathml(node.astext(), as_block=isinstance(node, nodes.math_block)))
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    # Browsers draw MathML themselves, whereas Sphinx's default fetches a script.
    app.add_html_math_renderer("mathml", (_write_math, None), (_write_math, None))
