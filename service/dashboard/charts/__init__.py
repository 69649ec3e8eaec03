"""The geometry of charts. `templates/parts/charts.html` draws it as SVG."""
