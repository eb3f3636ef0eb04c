"""`make gpu-check`: whether Sayso is right on this machine, and how fast. It needs no network, Ray or download."""
