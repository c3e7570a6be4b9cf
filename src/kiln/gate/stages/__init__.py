"""The cheap stages that rank a plan's arms before the gates. Like a gate, each collects, and then judges."""
