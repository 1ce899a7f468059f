/* Names the things that people open in place of a GGUF file. */
#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "base/compiler.h"
#include "base/error.h"
#include "gguf/shard.h"

#define OLD_FORMAT "is in a format older than GGUF; get a GGUF file of the model"
#define SERVER_ERROR \
    "is a server's error message, not a model; check the address and your access, and download it again"
#define ARCHIVE "is an archive or a PyTorch checkpoint, not a GGUF file; unpack it, or get a GGUF file of the model"

static const struct {
    const char *start, *verdict;
} impostors[] = {
    {"<", "is an HTML or XML page, not a model; download it again, from an address with /resolve/ in place of /blob/"},
    {"version https://git-lfs", "is a Git LFS pointer, not the model itself; run `git lfs pull` in its repository"},
    {"{\"error", SERVER_ERROR},
    {"Entry not found", SERVER_ERROR},
    {"Invalid username", SERVER_ERROR},
    {"Access to model", SERVER_ERROR},
    {"{", "is JSON, not a GGUF file; to convert a Hugging Face folder, use `keepquant quantize`"},
    {"PK\3\4", ARCHIVE},
    {"\x1f\x8b", ARCHIVE},
    {"lmgg", OLD_FORMAT},
    {"fmgg", OLD_FORMAT},
    {"tjgg", OLD_FORMAT},
};

kq_status kq_gguf_identify(const uint8_t *bytes, size_t size) {
    if (!memcmp(bytes, KQ_GGUF_MAGIC, KQ_MIN(size, strlen(KQ_GGUF_MAGIC)))) return KQ_OK;
    if (size > 10 && !memcmp(bytes + 4, "\0\0\0\0{\"", 6))
        return kq_fail(KQ_ERROR_FORMAT,
                       "is a safetensors file, not GGUF; convert its folder with `keepquant quantize`");

    size_t start = size > 3 && !memcmp(bytes, "\xef\xbb\xbf", 3) ? 3 : 0;
    while (start < KQ_MIN(size, 1024) && isspace(bytes[start])) start++;
    for (size_t i = 0; i < KQ_COUNT(impostors); i++) {
        const size_t length = strlen(impostors[i].start);
        if (size - start >= length && !strncasecmp((const char *)bytes + start, impostors[i].start, length))
            return kq_fail(KQ_ERROR_FORMAT, "%s", impostors[i].verdict);
    }
    return kq_fail(KQ_ERROR_FORMAT, "is not a GGUF file: it does not start with \"GGUF\"; check the path, or download "
                                    "the model again");
}
