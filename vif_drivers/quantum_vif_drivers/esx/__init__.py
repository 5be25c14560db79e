"""The VIF driver for ESXi and vCenter. docs/hypervisors.md describes it."""

from quantum_vif_drivers.esx.driver import EsxDriver

__all__ = ["EsxDriver"]
