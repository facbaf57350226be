"""The papers' equations as pure functions. Time is the first axis and the batch the second.

What needs a gradient takes tensors. Bookkeeping on small host arrays takes NumPy, whose calls cost less.
"""
