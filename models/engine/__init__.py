"""Requests, and the plain Python that schedules them onto a runner."""
