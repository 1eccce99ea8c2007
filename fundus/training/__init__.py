"""Recipes into trained weights."""
