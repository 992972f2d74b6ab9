"""Rollout, reference and actor, together or apart. docs/roles.md describes them.

The actor's rank 0 is the controller. A rollout replica, or a reference apart, is a worker: a group
of ranks whose leader takes the controller's requests, and which is started again if it dies.
"""
