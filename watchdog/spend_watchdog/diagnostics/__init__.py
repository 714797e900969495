"""Views for a person, which change nothing: `status`, `check`, `drill` and `report`."""
