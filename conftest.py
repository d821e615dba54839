pytest_plugins = ["onceward.testing.fixtures"]
