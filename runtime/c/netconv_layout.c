/* Gives each buffer of a specialization its place, other than its inputs and outputs. */
#include "netconv_internal.h"

#define LEAST_VARYING_BYTES (1 << 14)

static size_t bytes_needed(Session *session, const Specialization *s, const Buffer *buffer) {
    Shape flat = {1, {nc_size(session, s, buffer->size)}};
    return nc_bytes(session, buffer->type, &flat);
}

static int is_in_arena(const Buffer *buffer) { return buffer->kind == BUFFER_TEMPORARY && buffer->is_used; }

static int larger_first(const void *first, const void *second) {
    const Buffer *a = *(Buffer *const *)first, *b = *(Buffer *const *)second;
    return a->reserved != b->reserved ? (a->reserved < b->reserved ? 1 : -1) : a < b ? -1 : a > b;
}

/* Puts the buffer at the lowest address that is free during its lifetime. `placed` stays sorted by address. */
static void place(Session *session, Buffer *buffer, Buffer **placed, int count) {
    int at = 0;
    buffer->arena = 0;
    buffer->offset = 0;
    for (; at < count; at++) {
        const Buffer *other = placed[at];
        if (other->last_use < buffer->first_use || buffer->last_use < other->first_use || other->arena < buffer->arena)
            continue;
        if (other->arena > buffer->arena || other->offset >= buffer->offset + buffer->reserved) break;
        if (other->offset + other->reserved > buffer->offset) buffer->offset = other->offset + other->reserved;
        if (buffer->offset + buffer->reserved > session->largest_buffer) {
            buffer->arena++;
            buffer->offset = 0;
        }
    }
    for (at = count; at; at--) {
        const Buffer *before = placed[at - 1];
        if (before->arena < buffer->arena || (before->arena == buffer->arena && before->offset <= buffer->offset))
            break;
        placed[at] = placed[at - 1];
    }
    placed[at] = buffer;
}

/* A size that has outgrown its room gets half as much again, so that this is rarely needed. */
static void lay_out(Session *session, Specialization *s) {
    Buffer **sorted = nc_scratch(session, 2 * (size_t)s->buffers.count * sizeof *sorted);
    int count = 0, has_grown = s->is_laid_out;
    s->is_laid_out = 0;
    EACH(Buffer, buffer, s->buffers) {
        if (!is_in_arena(buffer)) continue;
        size_t size = bytes_needed(session, s, buffer);
        if (buffer->size >= 0 && has_grown && size + size / 2 <= session->largest_buffer) size += size / 2;
        if (buffer->size >= 0 && size < LEAST_VARYING_BYTES) size = LEAST_VARYING_BYTES;
        buffer->reserved = ROUND_UP(size ? size : 1, ALIGNMENT);
        sorted[count++] = buffer;
    }
    qsort(sorted, (size_t)count, sizeof *sorted, larger_first);
    for (int at = 0; at < count; at++) place(session, sorted[at], sorted + count, at);
    s->is_laid_out = 1;
}

static Block *arena_of_at_least(Session *session, const Specialization *s, int number, size_t size) {
    if (number >= session->arenas.count) {
        Block **more = NEW(session, Block *, number + 1);
        for (int at = 0; at < session->arenas.count; at++) more[at] = session->arenas.at[at];
        session->arenas.at = more;
        session->arenas.count = number + 1;
    }
    Block **arena = &session->arenas.at[number];
    if (*arena && (*arena)->size >= size) return *arena;
    EACH(Buffer, buffer, s->buffers)
        if (is_in_arena(buffer) && buffer->arena == number && buffer->offset + buffer->reserved > size)
            size = buffer->offset + buffer->reserved;
    if (*arena) { /* it goes first, since the device may not have room for both */
        nc_release(session, *arena);
        (*arena)->last_run = 0;
        *arena = NULL;
        nc_free_spare_blocks(session, 1);
    }
    *arena = nc_new_block(session, size);
    (*arena)->references++;
    return *arena;
}

static int is_table(const Buffer *buffer) { return buffer->kind == BUFFER_SIZES || buffer->kind == BUFFER_ADDRESSES; }

static Number table_entry(Session *session, const Specialization *s, const Buffer *table, SizeRef element) {
    if (table->kind == BUFFER_SIZES || !session->shares_memory) return s->sizes[element];
    int number = nc_size(session, s, element);
    if (number < 0 || number >= s->buffers.count || !s->buffers.at[number].block) nc_damaged(session);
    const Buffer *buffer = &s->buffers.at[number];
    return nc_whole((int64_t)((uintptr_t)buffer->block->host + buffer->offset));
}

/* The buffers that hold sizes or addresses share one block, which is written only when they have changed. */
static void write_tables(Session *session, Specialization *s) {
    size_t size = 0;
    EACH(Buffer, buffer, s->buffers)
        if (is_table(buffer)) {
            buffer->offset = size;
            size += ROUND_UP((size_t)buffer->elements.count * netconv_type_size(buffer->type) + 1, ALIGNMENT);
        }
    if (!size) return;
    unsigned char *tables = memset(nc_scratch(session, size), 0, size);
    if (!s->tables) (s->tables = nc_new_block(session, size))->references++;
    EACH(Buffer, buffer, s->buffers)
        if (is_table(buffer)) buffer->block = s->tables;
    EACH(Buffer, buffer, s->buffers)
        for (int at = 0; is_table(buffer) && at < buffer->elements.count; at++)
            nc_store_number(buffer->type, table_entry(session, s, buffer, buffer->elements.at[at]),
                            tables + buffer->offset + (size_t)at * netconv_type_size(buffer->type));
    if (!s->written_tables) s->written_tables = NEW(session, unsigned char, size);
    if (s->are_tables_written && !memcmp(s->written_tables, tables, size)) return;
    s->are_tables_written = 0;
    nc_write(session, s->tables, 0, tables, size);
    memcpy(s->written_tables, tables, size);
    s->are_tables_written = 1;
}

/* Frees the arenas, so that the next run starts from its own sizes and not from those of a larger one. */
void nc_forget_layouts(Session *session) {
    EACH(Segment, segment, session->plan.segments)
        EACH(Specialization, s, segment->specializations) s->is_laid_out = 0;
    EACH(Block *, arena, session->arenas) {
        nc_release(session, *arena);
        *arena = NULL;
    }
    nc_free_spare_blocks(session, INT64_MAX);
}

void nc_place_buffers(Session *session, Specialization *s) {
    int fits = s->is_laid_out;
    EACH(Buffer, buffer, s->buffers)
        if (is_in_arena(buffer)) fits &= bytes_needed(session, s, buffer) <= buffer->reserved;
    if (!fits) lay_out(session, s);
    EACH(Buffer, buffer, s->buffers) /* all arenas first, since growing one replaces it */
        if (is_in_arena(buffer)) arena_of_at_least(session, s, buffer->arena, buffer->offset + buffer->reserved);
    EACH(Buffer, buffer, s->buffers) {
        buffer->block = NULL;
        if (is_in_arena(buffer)) buffer->block = session->arenas.at[buffer->arena];
        if (buffer->kind == BUFFER_CONSTANT)
            buffer->block = nc_constant_block(session, &session->plan.constants.at[buffer->constant]);
        if (buffer->kind == BUFFER_FLAGS) {
            if (!s->flags)
                (s->flags = nc_new_block(session, (size_t)s->launches.count * sizeof(int32_t)))->references++;
            buffer->block = s->flags;
        }
    }
    write_tables(session, s);
}
