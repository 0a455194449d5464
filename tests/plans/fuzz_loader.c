/* Changes plans at random, makes each digest right again, and loads them: fuzz_loader SEED COUNT PLAN...
 * It prints how many the loader has accepted. A sanitizer ends it at the first fault. */
#include "netconv_internal.h"

#define HEADER_BYTES 48
#define MOST_BYTES (1 << 20)

static uint64_t random_state;

static size_t below(size_t end) { return (size_t)((random_state = nc_mix(random_state, 1)) % end); }

static void put(unsigned char *at, uint64_t number, size_t size) { memcpy(at, &number, size); }

/* Returns the new size. Most changes go to the tables, since the loader only checks where the rest lies. */
static size_t mutate(unsigned char *plan, size_t size, size_t word_count) {
    static const int32_t EDGES[] = {
        0, 1, -1, 2, 3, 16, 17, 127, 128, 4096, 65536, 1 << 30, INT32_MAX, INT32_MAX - 1, INT32_MIN};
    unsigned char *words = plan + HEADER_BYTES, *word = words + 4 * below(word_count), *end = words + 4 * word_count;
    size_t span = 4 * (1 + below(8));
    switch (below(12)) {
    case 0:
    case 1:
    case 2: put(word, (uint64_t)EDGES[below(sizeof EDGES / sizeof EDGES[0])], 4); break;
    case 3:
    case 4: put(word, nc_little_endian(word, 4) + below(9) - 4, 4); break;
    case 5: word[below(4)] ^= (unsigned char)(1 << below(8)); break;
    case 6: memmove(word, words + 4 * below(word_count), 4); break;
    case 7:
        if (word + span < end) memmove(word, word + span, (size_t)(end - word) - span);
        break;
    case 8:
        if (word + span < end) memmove(word + span, word, (size_t)(end - word) - span);
        break;
    case 9: plan[below(size)] = (unsigned char)below(256); break;
    case 10: put(plan + 32 + 8 * below(2), below(2) ? below(size + 8) : random_state, 8); break;
    default: return 1 + below(size);
    }
    return size;
}

int main(int count, char **arguments) {
    unsigned char *original = malloc(MOST_BYTES), *changed = malloc(MOST_BYTES);
    long accepted = 0, each = atol(arguments[2]) / (count - 3) + 1;
    random_state = (uint64_t)atol(arguments[1]);
    for (int seed = 3; seed < count; seed++) {
        FILE *file = fopen(arguments[seed], "rb");
        size_t whole = fread(original, 1, MOST_BYTES, file),
               word_count = (size_t)nc_little_endian(original + 32, 8) / 4;
        fclose(file);
        if (netconv_verify(original, whole, NULL)) return 1;
        for (long trial = 0; trial < each; trial++) {
            netconv_error error;
            size_t size = whole;
            memcpy(changed, original, size);
            for (size_t changes = 1 + below(2) * below(4); changes; changes--) size = mutate(changed, size, word_count);
            if (size >= HEADER_BYTES) {
                put(changed + 24, size, 8);
                put(changed + 16, nc_digest(changed + 24, size - 24, 0), 8);
            }
            unsigned char *exact = memcpy(malloc(size), changed, size); /* so that reading past its end shows */
            accepted += !netconv_verify(exact, size, &error);
            free(exact);
        }
    }
    printf("%ld\n", accepted);
    free(original);
    free(changed);
    return 0;
}
