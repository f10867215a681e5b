"""`mex-torch report`: curves and tables from a folder of runs."""
