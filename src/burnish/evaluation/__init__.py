"""Measure models on held-out data, and decide whether a candidate replaces the champion."""
