"""Each model is a plain loop that predicts a trial and then learns from it. Copy one to start your own."""
