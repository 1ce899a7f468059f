#include "hip/cards.h"

#include <stdio.h>

#include "backend/gpu/hip.h"

const mock_card *mock_cards;
static int current;

int hipGetDeviceCount(int *count) {
    for (*count = 0; mock_cards[*count].name;) ++*count;
    return 0;
}

int hipInit(unsigned flags) { return (void)flags, mock_cards->name ? 0 : KQ_HIP_NO_DEVICE; }
int hipGetDevice(int *device) { return *device = current, 0; }
int hipSetDevice(int device) { return current = device, 0; }
int hipDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int hipDeviceGetName(char *name, int room, int device) {
    return snprintf(name, room, "%s", mock_cards[device].name), 0;
}
int hipDeviceTotalMem(size_t *bytes, int device) { return *bytes = mock_cards[device].total_bytes, 0; }

int hipMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = mock_cards[current].free_bytes;
    return hipDeviceTotalMem(total_bytes, current);
}

int hipDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == KQ_HIP_INTEGRATED ? mock_cards[device].integrated : 1;
    return 0;
}

int hipGetDevicePropertiesR0600(kq_hip_properties *properties, int device) {
    snprintf(properties->architecture, sizeof properties->architecture, "%s", mock_cards[device].architecture);
    return 0;
}
