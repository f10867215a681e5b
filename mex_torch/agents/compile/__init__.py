"""Handing a function of tensors to a compiler. Only `script.py` and `runtime.py` know which."""
