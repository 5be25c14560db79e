"""The `[webhooks]` section."""

from quantum.model import Settings


class WebhookSettings(Settings, frozen=True):
    pass
