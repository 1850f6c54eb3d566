"""`scan` and `associative_scan`: a user's own loop, with its gradient, in one launch a pass.

`apart/` takes a step apart into loops and the work around them, and knows nothing of GPUs. `takeover.py` decides
whether to, and runs each loop as an op of its kind.
"""
