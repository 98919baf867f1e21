"""The simulator, the pytest fixture and the demo, and the programs that they run."""
