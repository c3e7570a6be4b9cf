"""Carrying out a plan: starting and stopping servers, and bringing production back."""
