"""Pure functions from devices and a model's costs to a plan, or to a refusal with the numbers."""
