from netconv.cli import common
from netconv.cli.output import print_json, print_table


def devices(as_json: common.Json = False) -> None:
    """List the OpenCL devices. Number 0 is the default."""
    from netconv.runtime.devices import require_devices

    rows = [
        {
            "index": device.index,
            "name": device.name,
            "type": device.kind,
            "platform": device.platform,
            "driver": device.handle.driver_version,
            "compute_units": device.handle.max_compute_units,
            "memory_mib": device.handle.global_mem_size >> 20,
        }
        for device in require_devices()
    ]
    if as_json:
        print_json({"devices": rows})
    else:
        print_table(
            ["number>", "name", "type", "platform", "driver", "units>", "MiB>"], (list(r.values()) for r in rows)
        )
