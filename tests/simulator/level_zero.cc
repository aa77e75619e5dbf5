// libze_loader.so.1. A device handle is a Unit.
#include <cstring>

#include "device.h"

using namespace sim;

namespace {

constexpr int kUninitialized = 0x78000001, kInvalidArgument = 0x78000004;

struct DeviceProperties {
  uint32_t stype;
  void* next;
  uint32_t type, vendor_id, device_id, flags, subdevice_id;
  char unused[60];
  uint8_t uuid[16];
  char name[256];
};
static_assert(sizeof(DeviceProperties) == 368);

struct PciProperties {
  uint32_t stype;
  void* next;
  uint32_t domain, bus, device, function;
};

int list(const std::vector<Unit>& units, uint32_t* count, Unit** handles) {
  for (uint32_t i = 0; handles && i < *count; ++i) handles[i] = new Unit(units.at(i));
  return *count = units.size(), 0;
}

}  // namespace

SIM_EXPORT int zeInit(uint32_t) { return level_zero_roots().empty() ? kUninitialized : 0; }
SIM_EXPORT int zeDriverGet(uint32_t* count, Unit** drivers) {
  return list({Unit()}, count, drivers);
}
SIM_EXPORT int zeDeviceGet(void*, uint32_t* count, Unit** devices) {
  return list(level_zero_roots(), count, devices);
}

SIM_EXPORT int zeDeviceGetSubDevices(Unit* unit, uint32_t* count, Unit** tiles) {
  if (unit->part >= 0 || !unit->has('t')) return list({}, count, tiles);
  return list({unit->child(0), unit->child(1)}, count, tiles);
}

SIM_EXPORT int zeDeviceGetProperties(Unit* unit, DeviceProperties* properties) {
  if (properties->stype != 3 || properties->next) return kInvalidArgument;
  properties->type = 1;
  properties->vendor_id = 0x8086;
  properties->flags = unit->has('i');
  unit->write_uuid(properties->uuid);
  return strcpy(properties->name, unit->name.c_str()), 0;
}

SIM_EXPORT int zeDevicePciGetPropertiesExt(Unit* unit, PciProperties* properties) {
  if (properties->stype != 0x10008) return kInvalidArgument;
  unit->has('i') ? properties->device = 2 : properties->bus = 0x1a + unit->card;
  return 0;
}
