"""Runs a module's own code on parts of its parameters, by planner/module_rules.hpp."""
