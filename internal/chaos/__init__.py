"""Seeded faults against a real runner process, and an independent check of the guarantees."""
