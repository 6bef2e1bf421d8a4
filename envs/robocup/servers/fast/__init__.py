"""A lean server for the `rcssservermj` protocol, with a private world per connection. No client imports it."""
