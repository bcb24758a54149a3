"""The worker process that runs Python environments for kronrl.

These modules are embedded in the kronrl binary, which sends their source to each worker it spawns.
They need not be installed, and may import only each other and the environment's own packages.
"""
