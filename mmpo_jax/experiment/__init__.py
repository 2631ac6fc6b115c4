"""Turns a config into objects: the model, the agent, the task and the algorithm."""
