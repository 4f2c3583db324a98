/* Copying into memory that is too large for any cache. */
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(__SSE2__)
#include <emmintrin.h>

/* Ordinary stores would first read the target. `memcpy` knows that, but sees only one round's worth. */
static inline void copy_past_cache(unsigned char *target, const unsigned char *source, size_t length) {
    const size_t gap = -(uintptr_t)target % 64;
    size_t done = gap < length ? gap : length;
    memcpy(target, source, done);
    for (; done + 64 <= length; done += 64) {
        for (size_t part = done; part < done + 64; part += 16)
            _mm_stream_si128((void *)(target + part), _mm_loadu_si128((const void *)(source + part)));
    }
    memcpy(target + done, source + done, length - done);
    _mm_sfence();
}
#else
#define copy_past_cache memcpy
#endif
