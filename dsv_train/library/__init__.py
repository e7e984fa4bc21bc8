"""DSV for code that is not our trainer. `dsv_train` itself has the public names."""
