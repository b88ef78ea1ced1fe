"""Reaches the Cloud TPU client inside a `TPUClusterResolver`, which does not expose it."""

from typing import Any


def state_and_health(resolver: Any) -> tuple[str | None, str | None]:
    client = resolver._cloud_tpu_client
    return client.state(), client.health()
