/* The transport to Tenstorrent's simulator, libttsim.so, which stands in for the card's PCI function. */
#include <dlfcn.h>
#include <stdatomic.h>

#include "backend/tt/driver.h"
#include "backend/tt/transport.h"
#include "base/error.h"

enum { WINDOW_REGISTERS = 0x1fc00000, CONFIG_ID = 0, CONFIG_BAR = 0x10, IDLE_CLOCKS = 200, PATIENCE = 200000 };

static struct {
    void (*read)(uint64_t address, void *host, uint32_t size);
    void (*write)(uint64_t address, const void *host, uint32_t size);
    void (*clock)(uint32_t clocks);
    uint64_t bar; /* 0 until it is loaded */
} simulator;

static atomic_flag in_use = ATOMIC_FLAG_INIT;

static kq_status aim(kq_tt_transport *transport, uint32_t tile, uint64_t base) {
    (void)transport;
    const uint32_t registers[] = {base / KQ_TT_WINDOW, tile << 11, KQ_TT_STRICT_ORDER << 6};
    for (size_t i = 0; i < 3; i++) simulator.write(simulator.bar + WINDOW_REGISTERS + 4 * i, &registers[i], 4);
    return KQ_OK;
}

static void read_window(kq_tt_transport *transport, uint32_t offset, void *host, uint32_t size) {
    (void)transport;
    simulator.read(simulator.bar + offset, host, size);
}

static void write_window(kq_tt_transport *transport, uint32_t offset, const void *host, uint32_t size) {
    (void)transport;
    simulator.write(simulator.bar + offset, host, size);
}

static void idle(kq_tt_transport *transport) {
    (void)transport;
    simulator.clock(IDLE_CLOCKS);
}

static void close_simulator(kq_tt_transport *transport) {
    (void)transport;
    atomic_flag_clear(&in_use);
}

/* It stays loaded: its exit call prints, and does not free its memory. */
static kq_status load(const char *path) {
    void *library = dlopen(path, RTLD_NOW);
    if (!library) return kq_fail(KQ_ERROR_DEVICE, "cannot load the simulator: %s", dlerror());
    void (*init)(void) = dlsym(library, "libttsim_init");
    uint32_t (*config)(uint32_t, uint32_t) = dlsym(library, "libttsim_pci_config_rd32");
    simulator.read = dlsym(library, "libttsim_pci_mem_rd_bytes");
    simulator.write = dlsym(library, "libttsim_pci_mem_wr_bytes");
    simulator.clock = dlsym(library, "libttsim_clock");
    if (init && config && simulator.read && simulator.write && simulator.clock) {
        init();
        if (config(0, CONFIG_ID) == ((uint32_t)KQ_TT_BLACKHOLE << 16 | KQ_TT_VENDOR)) {
            simulator.bar = (uint64_t)config(0, CONFIG_BAR + 4) << 32 | (config(0, CONFIG_BAR) & ~15u);
            return KQ_OK;
        }
    }
    dlclose(library);
    return kq_fail(KQ_ERROR_DEVICE, "%s is not ttsim's library for Blackhole", path);
}

kq_status kq_tt_open_simulator(const char *path, kq_tt_transport **transport) {
    static kq_tt_transport only;
    if (atomic_flag_test_and_set(&in_use)) return kq_fail(KQ_ERROR_DEVICE, "the simulator is already open");
    only = (kq_tt_transport){aim, read_window, write_window, NULL, idle, PATIENCE, close_simulator};
    const kq_status status = simulator.bar ? KQ_OK : load(path);
    if (status) close_simulator(&only);
    else *transport = &only;
    return status;
}
