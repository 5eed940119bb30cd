/* Runs a checked call's launches, through a driver or on the host. */
#include "launch.h"

enum { SPARE_BYTES = 16 };

/* A thread that finds its cache entry in use encodes the map afresh instead of waiting. */
static int encode_map(const Executable *executable, Py_ssize_t index, const int64_t *slots, Descriptor *out) {
    const Map *map = &executable->maps.items[index];
    MapKey key = {.address = slots[map->empty] ? map->spare : slots[map->address]};
    uint32_t steps[MAX_MAP_RANK];
    uint64_t hash = key.address;
    for (int axis = 0; axis < map->rank; axis++) {
        key.shape[axis] = slots[map->shape[axis]];
        key.strides[axis] = slots[map->strides[axis]];
        key.box[axis] = slots[map->box[axis]];
        steps[axis] = 1;
        hash = hash * 31 + key.shape[axis];
    }
    CachedMap *entry = &executable->cache[index * CACHED_MAPS + (hash * 0x9E3779B97F4A7C15u >> 58) % CACHED_MAPS];
    bool mine = !atomic_exchange_explicit(&entry->busy, true, memory_order_acquire);
    int status = 0;
    if (mine && !memcmp(&entry->key, &key, sizeof key)) {
        *out = entry->descriptor;
    } else {
        status = executable->driver.encode_map(out, map->dtype, map->rank, (void *)key.address, key.shape, key.strides,
                                               key.box, steps, 0, map->swizzle, PROMOTE_128_BYTES, 0);
        if (mine && !status) entry->key = key, entry->descriptor = *out;
    }
    if (mine) atomic_store_explicit(&entry->busy, false, memory_order_release);
    return status;
}

static void point_at_arguments(const Executable *executable, const Launch *launch, int64_t *slots, Descriptor *maps,
                               void **pointers) {
    const Slot *arguments = executable->arguments.items + launch->first_argument;
    for (int64_t i = 0; i < launch->argument_count; i++)
        pointers[i] = arguments[i] >= 0 ? (void *)&slots[arguments[i]] : (void *)&maps[~arguments[i]];
}

static int launch_on_device(const Executable *executable, const Launch *launch, int64_t *slots, Descriptor *maps,
                            void *stream, Predecessor before) {
    void *arguments[launch->argument_count + 1], *function = (void *)launch->function;
    point_at_arguments(executable, launch, slots, maps, arguments);
    const int64_t *block = launch->block, *cluster = launch->cluster;
    int64_t x = slots[launch->grid[0]], y = slots[launch->grid[1]], z = slots[launch->grid[2]];
    bool clustered = cluster[0] * cluster[1] * cluster[2] > 1;
    bool overlaps = before.is_free && slots[launch->overlaps];
    int64_t shared_bytes = overlaps && before.triggers ? slots[launch->spread_bytes] : launch->shared_bytes;
    if (!clustered && !launch->cooperative && !overlaps)
        return executable->driver.launch(function, x, y, z, block[0], block[1], block[2], shared_bytes, stream, arguments,
                                         NULL);
    LaunchAttribute attributes[3];
    LaunchConfig config = {{x, y, z}, {block[0], block[1], block[2]}, shared_bytes, stream, attributes, 0};
    if (clustered)
        attributes[config.attribute_count++] = (LaunchAttribute){ATTRIBUTE_CLUSTER, {{cluster[0], cluster[1], cluster[2]}}};
    if (launch->cooperative) attributes[config.attribute_count++] = (LaunchAttribute){ATTRIBUTE_COOPERATIVE, {{1}}};
    if (overlaps) attributes[config.attribute_count++] = (LaunchAttribute){ATTRIBUTE_DEPENDENT_LAUNCH, {{1}}};
    return executable->driver.launch_with_attributes(&config, function, arguments, NULL);
}

static int clear_on_device(const Executable *executable, const int64_t *slots, void *stream) {
    int status = 0;
    for (Py_ssize_t i = 0; i < executable->maps.count && !status; i++) {
        const Map *map = &executable->maps.items[i];
        if (slots[map->needed] && slots[map->empty] && map->clear_spare)
            status = executable->driver.fill(map->spare, 0, SPARE_BYTES, stream);
    }
    for (Py_ssize_t i = executable->given; i < executable->parameters.count && !status; i++) {
        int64_t count = slots[executable->parameters.items[i].zeroed_bytes];
        if (count) status = executable->driver.fill(slots[i], 0, count, stream);
    }
    return status;
}

static bool run_in_context(const Executable *executable, int64_t *slots, void *stream, Fault *fault) {
    Descriptor maps[executable->maps.count + 1];
    int status;
    for (Py_ssize_t i = 0; i < executable->maps.count; i++)
        if (slots[executable->maps.items[i].needed] && (status = encode_map(executable, i, slots, &maps[i])))
            return fail(fault, MAP_FAILED, executable->maps.items[i].address, status);
    if ((status = clear_on_device(executable, slots, stream))) return fail(fault, DRIVER_FAILED, 0, status);
    const Launch *last = NULL;
    for (Py_ssize_t i = 0; i < executable->launches.count; i++) {
        const Launch *launch = &executable->launches.items[i];
        if (!slots[launch->needed]) continue;
        Predecessor before = last ? (Predecessor){true, last->triggers} : follow_last_call(executable, slots, stream, launch);
        if ((status = launch_on_device(executable, launch, slots, maps, stream, before)))
            return fail(fault, DRIVER_FAILED, i, status);
        last = launch;
    }
    return true;
}

static bool run_on_device(const Executable *executable, int64_t *slots, void *stream, Fault *fault) {
    void *current = NULL;
    int status = executable->driver.get_context(&current);
    bool away = current != executable->context;
    if (!status && away) status = executable->driver.set_context(executable->context);
    if (status) return fail(fault, DRIVER_FAILED, 0, status);
    bool done = run_in_context(executable, slots, stream, fault);
    if (away) executable->driver.set_context(current);
    return done;
}

static bool run_on_host(const Executable *executable, int64_t *slots, Fault *fault) {
    for (Py_ssize_t i = executable->given; i < executable->parameters.count; i++) {
        int64_t count = slots[executable->parameters.items[i].zeroed_bytes];
        if (count) memset((void *)slots[i], 0, count);
    }
    for (Py_ssize_t i = 0; i < executable->launches.count; i++) {
        const Launch *launch = &executable->launches.items[i];
        if (!slots[launch->needed]) continue;
        void *arguments[launch->argument_count + 1];
        point_at_arguments(executable, launch, slots, NULL, arguments);
        int64_t grid[3] = {slots[launch->grid[0]], slots[launch->grid[1]], slots[launch->grid[2]]};
        const char *message = ((HostFunction *)launch->function)(arguments, grid);
        if (message) return fail(fault, HOST_FAILED, i, (int64_t)message);
    }
    return true;
}

bool run_launches(const Executable *executable, int64_t *slots, void *stream, Fault *fault) {
    if (executable->engine == ON_DEVICE) return run_on_device(executable, slots, stream, fault);
    return run_on_host(executable, slots, fault);
}
