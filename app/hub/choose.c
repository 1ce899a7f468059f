#include "choose.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "support.h"
#include "text.h"

#define SHARD_PATTERN "-00000-of-00000.gguf"

/* Where the name ends as a shard's does, or NULL. */
static const char *shard_suffix(const char *name) {
    if (strlen(name) < strlen(SHARD_PATTERN)) return NULL;
    const char *suffix = name + strlen(name) - strlen(SHARD_PATTERN);
    for (size_t i = 0; suffix[i]; i++)
        if (SHARD_PATTERN[i] == '0' ? !strchr("0123456789", suffix[i]) : suffix[i] != SHARD_PATTERN[i]) return NULL;
    return suffix;
}

int shard_count(const char *first_shard) {
    const char *suffix = shard_suffix(first_shard);
    const long count = suffix ? strtol(suffix + strlen("-00001-of-"), NULL, 10) : 1;
    return count > 1 ? (int)count : 1;
}

void shard_name(const char *first_shard, int number, char *name, size_t size) {
    const char *suffix = shard_suffix(first_shard);
    if (suffix)
        print_into(name, size, "%.*s-%05d%s", (int)(suffix - first_shard), first_shard, number,
                   suffix + strlen("-00001"));
    else print_into(name, size, "%s", first_shard);
}

static const char *base_name(const char *name) { return strrchr(name, '/') ? strrchr(name, '/') + 1 : name; }

/* Vision projectors, draft heads and importance matrices are GGUF files too. */
static bool is_model(const char *name) {
    const char *base = base_name(name), *suffix = shard_suffix(name);
    return ends_with(name, ".gguf") && !strcasestr(name, "mmproj") && strncasecmp(base, "mtp-", 4) != 0 &&
           !starts_with(base, "imatrix") && (!suffix || starts_with(suffix, "-00001"));
}

typedef enum { NO_MATCH, DYNAMIC_MATCH /* UD-Q4_K_M for Q4_K_M */, EXACT_MATCH } match;

/* The quantization must stand as a word, so that Q4_K is not Q4_K_M, nor F16 BF16. */
static match match_of(const char *name, const char *quant) {
    for (const char *at = name; (at = strcasestr(at, quant)); at++) {
        if ((at > name && !strchr("-._/", at[-1])) || !strchr("-./", at[strlen(quant)])) continue;
        return at - name >= 3 && !strncasecmp(at - 3, "UD-", 3) ? DYNAMIC_MATCH : EXACT_MATCH;
    }
    return NO_MATCH;
}

/* Among equals the shortest name wins, as the plainest variant. */
static const char *best_match(json_t *files, const char *quant, match least) {
    const char *name, *best = NULL;
    json_t *entry;
    json_object_foreach(files, name, entry) {
        const match found = is_model(name) ? match_of(name, quant) : NO_MATCH;
        if (found < least) continue;
        const bool plainer =
            !best || (strlen(name) == strlen(best) ? strcmp(name, best) < 0 : strlen(name) < strlen(best));
        if (found > least || plainer) {
            best = name;
            least = found;
        }
    }
    return best;
}

const char *choose_gguf(json_t *files, const char *quant, bool strict) {
    if (quant || strict) return best_match(files, quant ? quant : DEFAULT_QUANT, strict ? EXACT_MATCH : DYNAMIC_MATCH);
    static const char *const nearest[] = {DEFAULT_QUANT, "Q4_K_XL", "Q4_K_S", "IQ4_XS",
                                          "Q4_0",        "Q5_K_M",  "Q6_K",   "Q8_0"};
    const char *name = NULL, *only = NULL;
    for (size_t i = 0; !name && i < COUNT(nearest); i++) name = best_match(files, nearest[i], DYNAMIC_MATCH);
    if (name) return name;
    json_t *entry;
    json_object_foreach(files, name, entry) {
        if (!is_model(name)) continue;
        if (only) return NULL;
        only = name;
    }
    return only;
}

void list_ggufs(json_t *files, char *text, size_t size) {
    const char *name;
    json_t *entry;
    text[0] = 0;
    json_object_foreach(files, name, entry) {
        const size_t used = strlen(text);
        if (is_model(name) && !print_into(text + used, size - used, "%s%s", used ? ", " : "", base_name(name))) return;
    }
}
