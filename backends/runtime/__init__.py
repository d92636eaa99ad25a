"""Threads, machine resources and batch sizes, shared by every backend."""
