apiVersion: v2
name: sayso
description: "A Ray Serve cluster for decision models: typed questions in, calibrated probabilities out."
type: application
version: 0.1.0
appVersion: 0.1.0
