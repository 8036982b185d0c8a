"""Sphinx's settings. Nothing here uses the network."""

from importlib import metadata

project = "pymc_calib"
author = copyright = "The pymc_calib developers"
version = release = metadata.version(project)

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3

autodoc_default_options = {
    "members": True,
    "member-order": "bysource",
    "exclude-members": "to_record, from_record",
}
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
napoleon_use_ivar = True

html_theme_options = {"page_width": "1200px", "body_max_width": "none"}
