"""Demonstrations with an agent. Its model is scripted; its processes and kills are real."""
