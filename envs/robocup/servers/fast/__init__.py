"""A lean server for the `rcssservermj` protocol, with a private world per robot. No client imports it."""
