"""Tests that run the tables of `cases`, and the cases of `drawn`. A new op needs nothing here."""
