"""What a run of step 3 measures, prints and warns of."""
