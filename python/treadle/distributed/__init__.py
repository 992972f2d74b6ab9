"""Several ranks under one controller: rank 0 leads a `RankGroup`, and the others follow it.

Importing a module of this package does not import torch, so that followers can be started first.
"""
