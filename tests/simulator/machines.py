"""Writes the sysfs and /dev of a machine that does not exist."""

INTEGRATED_ADDRESS = "0000:00:02.0"


def address_of(card):
    return f"0000:{0x1A + card:02x}:00.0"


def write(folder, **attributes):
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in attributes.items():
        if value is not None:
            (folder / name).write_text(f"{value}\n")
    return folder


def add_pci_device(root, address, vendor, pci_class, numa_node=-1):
    folder = root / "sys/bus/pci/devices" / address
    return write(folder, vendor=vendor, numa_node=numa_node, **{"class": pci_class})


def add_nvidia_gpu(root, card):
    add_pci_device(root, address_of(card), "0x10de", "0x030200", card % 2)


def add_gaudi(root, card, module, model="GAUDI2", status="Operational", old=False, mounted=True):
    add_pci_device(root, address_of(card), "0x1da3", "0x120000", card % 2)
    stem, sysfs, nodes = ("hl", "habanalabs", "dev") if old else ("accel", "accel", "dev/accel")
    for name in (f"{stem}{card}", f"{stem}_controlD{card}"):
        folder = root / "sys/class" / sysfs / name
        attributes = {"module_id": module, "pci_addr": address_of(card), "status": status}
        write(folder if old else folder / "device", device_type=model, **attributes)
        write(root / nodes, **{name: "" if mounted else None})


def add_intel_gpu(root, card, integrated=False, driver="i915", mounted=True):
    address = INTEGRATED_ADDRESS if integrated else address_of(card)
    folder = add_pci_device(root, address, "0x8086", "0x038000", card % 2)
    if driver:
        (folder / "driver").symlink_to(write(root / "sys/bus/pci/drivers" / driver))
        write(folder / "drm" / f"renderD{128 + card}")
        write(root / "dev/dri", **{f"renderD{128 + card}": "" if mounted else None})


def add_distribution(site, name, version):
    folder = site / f"{name.replace('-', '_')}-{version}.dist-info"
    write(folder, METADATA=f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}")
