/* Failures, the session's memory on the host, texts, shapes and the digest. */
#include "netconv_internal.h"

#include <stdarg.h>

#define CHAIN_BYTES 16 /* keeps what follows aligned for any type */

void nc_fail(Session *session, netconv_status status, const char *format, ...) {
    if (session->error) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(session->error->message, sizeof session->error->message, format, arguments);
        va_end(arguments);
    }
    session->status = status;
    longjmp(session->on_failure, 1);
}

void nc_damaged(Session *session) {
    nc_fail(session, NETCONV_BAD_INPUT, "%s: the plan's tables are damaged. Compile it again.", session->label);
}

void nc_append(char *text, size_t capacity, const char *format, ...) {
    size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, capacity - used, format, arguments);
    va_end(arguments);
}

void nc_append_shape(char *text, size_t capacity, const Shape *shape) {
    nc_append(text, capacity, "[");
    for (int axis = 0; axis < shape->rank; axis++) nc_append(text, capacity, axis ? ", %d" : "%d", shape->at[axis]);
    nc_append(text, capacity, "]");
}

static NO_RETURN void out_of_memory(Session *session) {
    nc_fail(session, NETCONV_DEVICE_FAULT, "The host has run out of memory.");
}

void *nc_allocate(Session *session, size_t count, size_t size) {
    void **link = count <= (SIZE_MAX - CHAIN_BYTES) / size ? calloc(1, CHAIN_BYTES + count * size) : NULL;
    if (!link) out_of_memory(session);
    *link = session->allocations;
    session->allocations = link;
    return (char *)link + CHAIN_BYTES;
}

void *nc_scratch(Session *session, size_t size) {
    if (size >= session->scratch_size) {
        free(session->scratch);
        session->scratch = size < SIZE_MAX ? malloc(size + 1) : NULL;
        session->scratch_size = session->scratch ? size + 1 : 0;
        if (!session->scratch) out_of_memory(session);
    }
    return session->scratch;
}

void nc_free_allocations(Session *session) {
    while (session->allocations) {
        void **link = session->allocations;
        session->allocations = *link;
        free(link);
    }
    free(session->scratch);
}

size_t nc_bytes(Session *session, netconv_type type, const Shape *shape) {
    double count = 1; /* exact up to the limit, and it cannot wrap */
    for (int axis = 0; axis < shape->rank; axis++) {
        if (shape->at[axis] < 0) nc_damaged(session);
        count *= shape->at[axis];
    }
    if (count > INT_MAX || count > (double)(SIZE_MAX / 4 / netconv_type_size(type)))
        nc_fail(session, NETCONV_BAD_INPUT, "A tensor has %.0f elements, which is too many.", count);
    return (size_t)count * netconv_type_size(type);
}

int nc_same_shape(const Shape *a, const Shape *b) {
    return a->rank == b->rank && !memcmp(a->at, b->at, (size_t)a->rank * sizeof a->at[0]);
}

/* The host is little-endian too, which netconv_load.c checks. */
uint64_t nc_little_endian(const unsigned char *bytes, int count) {
    uint64_t number = 0;
    memcpy(&number, bytes, (size_t)count);
    return number;
}

/* XXH64, which is fast enough to cover all the weights at every start. */
#define PRIME1 UINT64_C(0x9E3779B185EBCA87)
#define PRIME2 UINT64_C(0xC2B2AE3D27D4EB4F)
#define PRIME3 UINT64_C(0x165667B19E3779F9)
#define PRIME4 UINT64_C(0x85EBCA77C2B2AE63)
#define PRIME5 UINT64_C(0x27D4EB2F165667C5)
#define ROTATE(number, bits) ((number) << (bits) | (number) >> (64 - (bits)))

static uint64_t absorb(uint64_t lane, uint64_t word) {
    lane += word * PRIME2;
    return ROTATE(lane, 31) * PRIME1;
}

uint64_t nc_digest(const void *bytes, size_t size, uint64_t seed) {
    const unsigned char *at = bytes, *end = at + size;
    uint64_t hash = seed + PRIME5;
    if (size >= 32) {
        uint64_t a = seed + PRIME1 + PRIME2, b = seed + PRIME2, c = seed, d = seed - PRIME1;
        for (uint64_t words[4]; end - at >= 32; at += 32) {
            memcpy(words, at, sizeof words);
            a = absorb(a, words[0]);
            b = absorb(b, words[1]);
            c = absorb(c, words[2]);
            d = absorb(d, words[3]);
        }
        uint64_t lanes[4] = {a, b, c, d};
        hash = ROTATE(a, 1) + ROTATE(b, 7) + ROTATE(c, 12) + ROTATE(d, 18);
        for (int lane = 0; lane < 4; lane++) hash = (hash ^ absorb(0, lanes[lane])) * PRIME1 + PRIME4;
    }
    hash += size;
    for (; end - at >= 8; at += 8) {
        hash ^= absorb(0, nc_little_endian(at, 8));
        hash = ROTATE(hash, 27) * PRIME1 + PRIME4;
    }
    for (; end - at >= 4; at += 4) {
        hash ^= nc_little_endian(at, 4) * PRIME1;
        hash = ROTATE(hash, 23) * PRIME2 + PRIME3;
    }
    for (; at < end; at++) {
        hash ^= *at * PRIME5;
        hash = ROTATE(hash, 11) * PRIME1;
    }
    hash = (hash ^ hash >> 33) * PRIME2;
    hash = (hash ^ hash >> 29) * PRIME3;
    return hash ^ hash >> 32;
}
