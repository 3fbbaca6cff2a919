"""Sphinx's settings for the manual. `make docs` builds it."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

project = "qdelta"
extensions = ["myst_parser", "breathe", "autoapi.extension", "sphinx.ext.napoleon"]
extensions += ["sphinx-mathjax-offline"]  # so that a page loads nothing from elsewhere
extensions += ["doxygen", "field_comments", "navigation"]  # in this folder

# The pages are GitHub's Markdown: its anchors, and its fences for equations.
myst_heading_anchors = 4
myst_fence_as_directive = ["math"]
highlight_language = "text"
smartquotes = False

html_theme = "furo"
html_title = "qdelta"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_show_copyright = False
html_copy_source = False
maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"

breathe_default_members = ("members", "undoc-members")
breathe_domain_by_extension = {"h": "c"}
breathe_show_include = False  # users include the top-level headers
suppress_warnings = ["duplicate_declaration.cpp"]  # each C++ page opens the namespace qdelta

# AutoAPI reads the package without importing it, so the site needs neither a compiler nor torch.
autoapi_dirs = ["../python/qdelta"]
autoapi_root = "api/python"
autoapi_ignore = ["*/experiment/*", "*/experiments/*"]
autoapi_options = ["members", "undoc-members", "imported-members", "show-module-summary"]
autoapi_add_toctree_entry = False
napoleon_use_param = False
default_role = "literal"
