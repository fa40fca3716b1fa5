"""Bacteria from Raman spectra."""
