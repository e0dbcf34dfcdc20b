"""Input pipelines on Ray that tell you where their time goes."""
