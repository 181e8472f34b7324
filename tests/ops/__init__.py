"""Tests that run the tables of `cases`. A new op needs rows there, and nothing here."""
