#define _GNU_SOURCE
#include "segment.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    SPINS = 100,
    /* Falling asleep and being woken takes about a fifth of this. */
    YIELDING_NANOSECONDS = 200 * 1000,
    SECOND = 1000 * 1000 * 1000,
};

int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * SECOND + time.tv_nsec;
}

/* Each member locks the byte of its index. The kernel lifts the lock as it would close a socket: at any kind of end. */
static struct flock lock_of(size_t member) {
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = (off_t)member, .l_len = 1};
}

static bool is_alive(const Segment *segment, size_t member) {
    struct flock lock = lock_of(member);
    return fcntl(segment->file, F_OFD_GETLK, &lock) == -1 || lock.l_type != F_UNLCK;
}

bool segment_attach(Segment *segment, int file, size_t rank, size_t size) {
    struct stat facts;
    struct flock lock = lock_of(rank);
    if (fstat(file, &facts) == -1 || fcntl(file, F_OFD_SETLK, &lock) == -1) return false;
    if ((size_t)facts.st_size != size * REGION_BYTES) {
        errno = EINVAL;
        return false;
    }
    if ((file = fcntl(file, F_DUPFD_CLOEXEC, 0)) == -1) return false;
    void *memory = mmap(NULL, size * REGION_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED) {
        int error = errno;
        close(file);
        errno = error;
        return false;
    }
    *segment = (Segment){.memory = memory, .file = file, .rank = rank, .size = size};
    atomic_store(&region_of(segment, rank)->presence, 1);
    return true;
}

bool segment_is_attached(const Segment *segment, size_t member) {
    /* Through the mapping, a part that nobody has reserved could raise SIGBUS. */
    uint32_t presence = 0;
    off_t offset = (off_t)(member * REGION_BYTES + offsetof(Region, presence));
    return pread(segment->file, &presence, sizeof presence, offset) == sizeof presence && presence;
}

bool segment_has_lost(const Segment *segment, size_t member) {
    return atomic_load(&region_of(segment, member)->has_left) || !is_alive(segment, member);
}

static void wake(_Atomic uint32_t *counter) { syscall(SYS_futex, counter, FUTEX_WAKE, INT_MAX, NULL, NULL, 0); }

void segment_leave(Segment *segment) {
    Region *own = region_of(segment, segment->rank);
    atomic_store(&own->has_left, 1);
    /* A sleeper that this misses wakes at its deadline, which is never far. */
    wake(&own->slots[0].step);
    wake(&own->slots[1].step);
}

void segment_detach(Segment *segment) {
    munmap(segment->memory, segment->size * REGION_BYTES);
    close(segment->file);
    segment->memory = NULL;
}

void segment_publish(Segment *segment) {
    Slot *slot = next_slot(segment);
    segment->awaited = 0;
    /* Sequentially consistent, as is their side: either we see the sleeper, or it sees the step. */
    atomic_store(&slot->step, ++segment->step);
    if (atomic_load(&region_of(segment, segment->rank)->sleepers)) wake(&slot->step);
}

void segment_ring(const Segment *segment, size_t member) {
    Region *region = region_of(segment, member);
    atomic_fetch_add(&region->bell, 1);
    if (atomic_load(&region->sleepers)) wake(&region->bell);
}

static inline void relax(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static bool spin_until_changed(const Segment *segment, _Atomic uint32_t *counter, uint32_t seen) {
    for (int spins = segment->may_spin ? SPINS : 1; spins; spins--, relax())
        if (atomic_load_explicit(counter, memory_order_acquire) != seen) return true;
    return false;
}

/* One pause in a wait that has lasted `waited` so far. `counter` is in `region`. */
static void pause_on(Region *region, _Atomic uint32_t *counter, uint32_t seen, int64_t waited, int64_t remaining) {
    if (waited < YIELDING_NANOSECONDS) {
        sched_yield();
        return;
    }
    struct timespec timeout = {.tv_sec = remaining / SECOND, .tv_nsec = remaining % SECOND};
    atomic_fetch_add(&region->sleepers, 1);
    if (atomic_load(counter) == seen) syscall(SYS_futex, counter, FUTEX_WAIT, seen, &timeout, NULL, 0);
    atomic_fetch_sub(&region->sleepers, 1);
}

void segment_await_ring(const Segment *segment, uint32_t seen, int64_t deadline) {
    Region *own = region_of(segment, segment->rank);
    if (spin_until_changed(segment, &own->bell, seen)) return;
    for (int64_t start = now(), time = start; time < deadline && atomic_load(&own->bell) == seen; time = now())
        pause_on(own, &own->bell, seen, time - start, deadline - time);
}

static Status await_member(Segment *segment, size_t member, int64_t deadline) {
    Region *peer = region_of(segment, member), *own = region_of(segment, segment->rank);
    Slot *slot = slot_of(segment, member);
    const int64_t start = now();
    for (int64_t time = start;; time = now()) {
        const bool is_late = time >= deadline;
        /* Before the step is read: a member may publish its last one and go. */
        const bool is_gone = atomic_load(&peer->has_left) || (is_late && !is_alive(segment, member));
        const uint32_t seen = atomic_load(&slot->step);
        if (seen == segment->step) return DONE;
        /* Both slots start at 0, the odd one too. */
        if (seen != segment->step - 2 && seen != 0) return CORRUPT;
        if (is_gone) return PEER_GONE;
        if (atomic_load(&own->has_left)) {
            segment->awaited = segment->rank;
            return PEER_GONE;
        }
        if (is_late) return PENDING;
        pause_on(peer, &slot->step, seen, time - start, deadline - time);
    }
}

bool segment_spin(Segment *segment) {
    for (; segment->awaited < segment->size; segment->awaited++) {
        _Atomic uint32_t *step = &slot_of(segment, segment->awaited)->step;
        if (segment->awaited == segment->rank) continue;
        if (!spin_until_changed(segment, step, segment->step - 2) || atomic_load(step) != segment->step) return false;
    }
    return true;
}

Status segment_await(Segment *segment, int64_t deadline) {
    if (segment_spin(segment)) return DONE;
    for (; segment->awaited < segment->size; segment->awaited++) {
        if (segment->awaited == segment->rank) continue;
        Status status = await_member(segment, segment->awaited, deadline);
        if (status != DONE) return status;
    }
    return DONE;
}
