"""Runs a VIF driver as if its caller were on a lab's host."""

from quantum.vif import VifDriver


def placed(driver, host):
    """The driver, with each plug and unplug made in `host`. So is any copy that its class makes."""

    class Placed(VifDriver):
        def __init__(self, settings):
            super().__init__(settings)
            self._driver = type(driver)(settings)

        def plug(self, vif, instance):
            return host.call(self._driver.plug, vif, instance)

        def unplug(self, vif, instance):
            return host.call(self._driver.unplug, vif, instance)

        def describe(self, vif):
            return self._driver.describe(vif)

    return Placed(driver.settings)
