"""The view under a cell.

`model` boils a report down. The other modules turn that into HTML and SVG with plain functions, one
module a tab. `saved` joins what is cheap into the form that the notebook stores, and `live` puts
everything behind widgets. Only `live`, `tabs` and `controls` import ipywidgets.
"""
