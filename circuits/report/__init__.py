"""Results in, one self-contained `report.html` and a `summary.json` out."""
