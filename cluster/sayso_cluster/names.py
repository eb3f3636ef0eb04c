"""What Sayso's applications and deployments are called in Ray Serve. The chart uses the same names."""

# It holds the gateways, and a lone model's replicas too.
APPLICATION = "sayso"
ENGINE = "engine"
GATEWAY = "gateway"


def application(model: str) -> str:
    """Returns the application of one model of a catalog."""
    return f"{APPLICATION}-{model}"


def model_of(application: str) -> str | None:
    return application.removeprefix(f"{APPLICATION}-") if application != APPLICATION else None
