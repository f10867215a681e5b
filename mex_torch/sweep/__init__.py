"""`mex-torch sweep`: a grid of runs, on local processes or a Ray cluster."""
