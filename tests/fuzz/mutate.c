/* Drives a fuzz target without libFuzzer.
 *   property_NAME COUNT            runs the seeds and COUNT mutations of them, the same on every run
 *   property_NAME --seeds FOLDER   writes the seeds, as a first corpus for libFuzzer */
#include <limits.h>

#include "base/random.h"
#include "fuzz/fuzz.h"

enum { MAX_SEEDS = 256, MAX_EDITS = 3, MAX_PIECE = 24 };

static kq_string seeds[MAX_SEEDS];
static size_t seed_count;
static uint64_t random_state = 1;

static size_t below(size_t bound) { return kq_random(&random_state) % bound; }

static void keep(const void *data, size_t size) {
    char *copy = malloc(size);
    require(copy && size && seed_count < MAX_SEEDS);
    seeds[seed_count++] = (kq_string){memcpy(copy, data, size), size};
}

/* Changes a byte, removes a piece, or inserts a piece of any seed. Returns the new size. */
static size_t edit(char *bytes, size_t size) {
    const size_t at = below(size);
    const kq_string donor = seeds[below(seed_count)];
    const size_t from = below(donor.size), length = 1 + below(MAX_PIECE);
    const size_t removed = KQ_MIN(length, size - at - 1), inserted = KQ_MIN(length, donor.size - from);
    switch (below(6)) {
    case 0: bytes[at] = (char)below(256); return size;
    case 1: bytes[at] = below(2) ? 0 : (char)0xff; return size;
    case 2: bytes[at] ^= (char)(1 << below(8)); return size;
    case 3: bytes[at] = donor.data[from]; return size;
    case 4: memmove(bytes + at, bytes + at + removed, size - at - removed); return size - removed;
    default:
        memmove(bytes + at + inserted, bytes + at, size - at);
        memcpy(bytes + at, donor.data + from, inserted);
        return size + inserted;
    }
}

static void run_mutation(void) {
    const kq_string seed = seeds[below(seed_count)];
    char *bytes = malloc(seed.size + (size_t)MAX_EDITS * MAX_PIECE);
    require(bytes);
    size_t size = seed.size;
    memcpy(bytes, seed.data, size);
    for (size_t edits = 1 + below(MAX_EDITS); edits--;) size = edit(bytes, size);
    uint8_t *exact = realloc(bytes, size); /* so that a sanitizer sees a read past the end */
    require(exact);
    LLVMFuzzerTestOneInput(exact, size);
    free(exact);
}

static void write_seeds(const char *folder) {
    for (size_t i = 0; i < seed_count; i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/seed-%zu", folder, i);
        FILE *file = fopen(path, "wb");
        require(file && fwrite(seeds[i].data, seeds[i].size, 1, file) && !fclose(file));
    }
}

int main(int argc, char **argv) {
    give_seeds(keep);
    require(seed_count && argc == 2 + (argc > 1 && !strcmp(argv[1], "--seeds")));
    if (argc == 3) {
        write_seeds(argv[2]);
        return EXIT_SUCCESS;
    }
    for (size_t i = 0; i < seed_count; i++) {
        LLVMFuzzerTestOneInput((const uint8_t *)seeds[i].data, seeds[i].size);
        require(accepted_inputs == i + 1);
    }
    const size_t count = strtoul(argv[1], NULL, 10);
    for (size_t i = 0; i < count; i++) run_mutation();
    printf("%zu seeds; %zu of %zu mutations were accepted\n", seed_count, accepted_inputs - seed_count, count);
    require(accepted_inputs - seed_count >= count / 50); /* or the properties were hardly tried */
    return EXIT_SUCCESS;
}
