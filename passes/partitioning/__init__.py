"""Builds the `ExecutionPlan`: which nodes run on the accelerator, in which partitions, at which bit width."""
