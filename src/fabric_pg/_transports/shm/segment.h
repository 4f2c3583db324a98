/* The memory that a group shares, and how its members keep in step.
 *
 * Each member has two slots, which only it writes. In every step it fills one, publishes it, waits until all others
 * have published theirs, and reads those. The slots alternate. So a member fills a slot again only after all have
 * published the step between, which they do once they have finished reading.
 */
#pragma once

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    MOST_MEMBERS = 256,
    SLOT_BYTES = 256 << 10,
    PIPE_BYTES = 2 * SLOT_BYTES,
    /* A multiple of every page size, so that each member can reserve its own part of the file. */
    REGION_BYTES = 2 * SLOT_BYTES + (64 << 10),
    /* Two of the cache's lines, which are fetched together. */
    APART = 128,
};

/* Of the first step of a call. */
typedef struct {
    uint32_t rounds;
    uint32_t packing;
    uint32_t unused;
    uint64_t digest;
    uint64_t balance;
} __attribute__((packed, aligned(4))) Header;

/* The counter, the header and the first bytes of data reach a peer in one line of the cache. */
typedef struct {
    alignas(APART) _Atomic uint32_t step;
    Header header;
    unsigned char data[SLOT_BYTES];
} Slot;

typedef struct {
    /* Non-zero once the member has attached. */
    alignas(APART) _Atomic uint32_t presence;
    /* Non-zero once it has closed or aborted the group. */
    _Atomic uint32_t has_left;
    /* How many threads sleep until this member publishes, or until its bell rings. */
    alignas(APART) _Atomic uint32_t sleepers;
    /* Goes up whenever something has happened in one of this member's pipes. */
    _Atomic uint32_t bell;
    /* A segment is for collectives or for messages. */
    union {
        Slot slots[2];
        unsigned char pipes[PIPE_BYTES];
    };
} Region;

_Static_assert(sizeof(Region) <= REGION_BYTES, "a region fits its part of the file");
_Static_assert(offsetof(Slot, data) == 32, "vector loads of the data do not straddle lines");
_Static_assert(ATOMIC_INT_LOCK_FREE == 2, "a lock inside the process would not bind the others");

typedef struct {
    unsigned char *memory;
    int file;
    size_t rank, size;
    /* Whether each member can have a core to itself. */
    bool may_spin;
    /* The last that this member has published. It wraps around. */
    uint32_t step;
    /* The members before this one are known to have published it too. */
    size_t awaited;
} Segment;

typedef enum { DONE, PENDING, DISAGREED, PEER_GONE, CORRUPT } Status;

/* Takes its own descriptor of the file, which must have its full size. Returns false with `errno` set. */
bool segment_attach(Segment *segment, int file, size_t rank, size_t size);
bool segment_is_attached(const Segment *segment, size_t member);
/* Ends the waits for this member, and its own. Safe while another thread waits. */
void segment_leave(Segment *segment);
void segment_detach(Segment *segment);
/* Whether the member has left, or its process has ended. */
bool segment_has_lost(const Segment *segment, size_t member);

void segment_publish(Segment *segment);
/* Whether all have published the current step, or do so within a few microseconds. It makes no system call. */
bool segment_spin(Segment *segment);
/* Until all have published the current step. Unless it is DONE, `awaited` is the member that it is about. */
Status segment_await(Segment *segment, int64_t deadline);

void segment_ring(const Segment *segment, size_t member);
/* Until this member's bell is no longer `seen`. Several threads may wait. */
void segment_await_ring(const Segment *segment, uint32_t seen, int64_t deadline);

/* Monotonic, in nanoseconds. */
int64_t now(void);

static inline Region *region_of(const Segment *segment, size_t member) {
    return (Region *)(void *)(segment->memory + member * REGION_BYTES);
}

/* What a member has published in the current step. */
static inline Slot *slot_of(const Segment *segment, size_t member) {
    return &region_of(segment, member)->slots[segment->step % 2];
}

/* What this member will publish next. */
static inline Slot *next_slot(const Segment *segment) {
    return &region_of(segment, segment->rank)->slots[(segment->step + 1) % 2];
}
