"""Runs a module's own code on the parts of its parameters. planner/module_rules.hpp has the rules."""
