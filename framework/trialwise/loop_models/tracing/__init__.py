"""Batching by tracing: a loop runs once on values that record their operations, and the tape is replayed."""
