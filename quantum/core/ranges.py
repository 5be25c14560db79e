"""How full the plugins' ranges of VLAN and VXLAN ids are."""

from msgspec.structs import astuple

from quantum.core import segments
from quantum.core.context import Context
from quantum.model.overview import RangeUsage


def usage(ctx: Context) -> list[RangeUsage]:
    """A range that several plugins share comes once. An id that waits on a host counts as used."""
    ranges = (each for plugin in ctx.setup.plugins.values() for each in plugin.id_ranges())
    return [
        RangeUsage(
            network_type=each.network_type,
            physical_network=each.physical_network,
            low=each.low,
            high=each.high,
            used=segments.ids_used(ctx.tx, *astuple(each)),
        )
        for each in dict.fromkeys(ranges)
    ]
