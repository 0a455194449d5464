/* Buffers on the device, and copies. A copy that the host can see is done when its call returns. */
#include "netconv_internal.h"

#define HUGE_PAGE (2 << 20)

/* The block is spare until something refers to it. */
static Block *add_block(Session *session, size_t size) {
    Block *block = calloc(1, sizeof *block);
    if (!block) nc_check_code(session, CL_OUT_OF_HOST_MEMORY, "making a buffer");
    block->size = size;
    block->serial = ++session->serials;
    block->last_run = session->attempts;
    block->next = session->blocks;
    return session->blocks = block;
}

static void create_buffer(Session *session, Block *block) {
    Code code = 0;
    uint64_t flags = CL_MEM_READ_WRITE | (block->host ? CL_MEM_USE_HOST_PTR : 0);
    block->memory = session->device.cl.CreateBuffer(session->context, flags, block->size, block->host, &code);
    nc_check_code(session, code, "making a buffer");
}

static Block *new_block_of_exactly(Session *session, size_t size) {
    Block *block = add_block(session, size);
    if (session->shares_memory) {
        size_t alignment = size >= HUGE_PAGE ? HUGE_PAGE : session->host_alignment > ALIGNMENT ? PAGE : ALIGNMENT;
        if (!(block->allocation = malloc(ROUND_UP(size, alignment) + alignment)))
            nc_check_code(session, CL_OUT_OF_HOST_MEMORY, "making a buffer");
        block->host = (unsigned char *)block->allocation + (alignment - (uintptr_t)block->allocation % alignment);
        if (size >= HUGE_PAGE) nc_want_huge_pages(block->host, ROUND_UP(size, alignment));
    }
    create_buffer(session, block);
    return block;
}

/* Sizes are rounded up by at most a quarter, so that a tensor that grows finds a spare block most of the time. */
Block *nc_new_block(Session *session, size_t size) {
    size_t step = ALIGNMENT;
    while (step < size / 8) step *= 2;
    size_t rounded = size ? ROUND_UP(size, step) : step;
    if (rounded > session->largest_buffer && size) rounded = size;
    for (Block **link = &session->spares, *block; (block = *link);) {
        if (!block->references && block->size != rounded) {
            link = &block->next_spare;
            continue;
        }
        *link = block->next_spare;
        block->is_listed_as_spare = 0;
        block->last_run = session->attempts;
        if (!block->references) return block; /* one may have been taken up again after it was listed */
    }
    return new_block_of_exactly(session, rounded);
}

/* Drivers would copy memory that starts elsewhere, so the buffer starts at the aligned address before the data. */
Block *nc_borrow_memory(Session *session, const void *data, size_t size, size_t *offset) {
    *offset = (uintptr_t)data % session->host_alignment;
    Block *block = add_block(session, *offset + size);
    block->is_borrowed = 1;
    block->host = (unsigned char *)((uintptr_t)data - *offset);
    create_buffer(session, block);
    return block;
}

Block *nc_borrow_buffer(Session *session, Handle buffer) {
    const OpenCL *cl = &session->device.cl;
    Handle context = NULL;
    Block *block = add_block(session, 0);
    block->is_borrowed = 1;
    cl->GetMemObjectInfo(buffer, CL_MEM_CONTEXT, sizeof context, &context, NULL);
    if (context != session->context)
        nc_fail(session, NETCONV_BAD_INPUT,
                "A buffer is not of the session's context. Give that context in the options.");
    cl->GetMemObjectInfo(buffer, CL_MEM_SIZE, sizeof block->size, &block->size, NULL);
    cl->RetainMemObject(block->memory = buffer);
    return block;
}

Block *nc_constant_block(Session *session, Constant *constant) {
    if (constant->block) return constant->block;
    Block *block;
    if (session->shares_memory && constant->size && (uintptr_t)constant->bytes % session->host_alignment == 0) {
        size_t offset;
        block = nc_borrow_memory(session, constant->bytes, constant->size, &offset);
        block->is_borrowed = 0;
    } else {
        block = new_block_of_exactly(session, constant->size ? constant->size : 1); /* no buffer may be empty */
        nc_write(session, block, 0, constant->bytes, constant->size);
    }
    block->references++;
    return constant->block = block;
}

static void list_as_spare(Session *session, Block *block) {
    block->is_listed_as_spare = 1;
    block->next_spare = session->spares;
    session->spares = block;
}

/* Drops a reference to a block, which may be NULL. */
void nc_release(Session *session, Block *block) {
    if (block && !--block->references && !block->is_borrowed && !block->is_listed_as_spare)
        list_as_spare(session, block);
}

void nc_free_spare_blocks(Session *session, int64_t unused_since) {
    session->spares = NULL;
    for (Block **link = &session->blocks, *block; (block = *link);) {
        if (block->references || (block->last_run >= unused_since && !block->is_borrowed)) {
            block->is_listed_as_spare = 0;
            if (!block->references && block->memory) list_as_spare(session, block);
            link = &block->next;
            continue;
        }
        *link = block->next;
        if (block->memory) session->device.cl.ReleaseMemObject(block->memory);
        free(block->allocation);
        free(block);
    }
}

static void check_reach(Session *session, const Block *block, size_t offset, size_t size) {
    if (!block || offset > block->size || size > block->size - offset) nc_damaged(session);
}

void nc_write(Session *session, Block *block, size_t offset, const void *data, size_t size) {
    if (!size) return;
    check_reach(session, block, offset, size);
    if (block->host)
        memcpy(block->host + offset, data, size);
    else
        nc_check_code(
            session,
            session->device.cl.EnqueueWriteBuffer(session->queue, block->memory, 1, offset, size, data, 0, NULL, NULL),
            "copying");
}

void nc_read(Session *session, Block *block, size_t offset, void *data, size_t size) {
    if (!size) return;
    check_reach(session, block, offset, size);
    if (block->host)
        memcpy(data, block->host + offset, size);
    else
        nc_check_code(
            session,
            session->device.cl.EnqueueReadBuffer(session->queue, block->memory, 1, offset, size, data, 0, NULL, NULL),
            "copying");
}

/* A pitch is the distance between two rows. It and the width are in bytes. */
void nc_copy_rows(Session *session, const Value *target, size_t target_pitch, const Value *source, size_t source_pitch,
                  size_t width, size_t rows) {
    const OpenCL *cl = &session->device.cl;
    if (!width || !rows) return;
    check_reach(session, target->block, target->offset, (rows - 1) * target_pitch + width);
    check_reach(session, source->block, source->offset, (rows - 1) * source_pitch + width);
    if (target->block->host && source->block->host) {
        for (size_t row = 0; row < rows; row++)
            memcpy(target->block->host + target->offset + row * target_pitch,
                   source->block->host + source->offset + row * source_pitch, width);
        return;
    }
    size_t from[3] = {source->offset, 0, 0}, to[3] = {target->offset, 0, 0}, region[3] = {width, rows, 1};
    Code code = cl->EnqueueCopyBufferRect(session->queue, source->block->memory, target->block->memory, from, to,
                                          region, source_pitch, 0, target_pitch, 0, 0, NULL, NULL);
    nc_check_code(session, code || !session->shares_memory ? code : cl->Finish(session->queue), "copying");
}
